"""Parse, tabulate, validate and infer CuTe layouts, and compute their access costs.

The names exported here are the public interface (docs/python.md). Submodules are internal.
"""

from layouts.api import audit, evaluate, infer, inspect, scan, validate
from layouts.core.errors import LayoutError, LayoutWarning
from layouts.core.layout import Layout
from layouts.core.swizzle import Swizzle
from layouts.hardware.transactions import sectors, wavefronts

__all__ = [
    "Layout",
    "LayoutError",
    "LayoutWarning",
    "Swizzle",
    "audit",
    "evaluate",
    "infer",
    "inspect",
    "scan",
    "sectors",
    "validate",
    "wavefronts",
]
