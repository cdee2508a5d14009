"""The lock that guards deferred imports.

A child that is forked while another thread is importing a module deadlocks when it imports that
module. A fork therefore acquires this lock first.
"""

# Fork handlers run in reverse order of registration, and imports need the lock of `logging`, so
# `logging` must register its handler first.
import logging  # noqa: F401
import os
import threading

IMPORT_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=IMPORT_LOCK.acquire,
        after_in_parent=IMPORT_LOCK.release,
        after_in_child=IMPORT_LOCK.release,
    )
