"""The recorder for the CuTe DSL: it hooks tracing and compilation, and launches no kernel.

It reads layouts and descriptors from the traced IR, and computes launches by interpreting the
lowered host code. Only `dsl_hooks` imports the DSL directly. This file must import nothing, since
`main` imports from this package before it knows whether the DSL is installed.
"""
