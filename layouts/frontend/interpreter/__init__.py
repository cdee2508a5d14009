"""The language-neutral partial evaluator: lazy values, scopes, control flow and aliasing.

Side effects are interpreted in program order, and only the layout algebra is deferred. Code that is
not interpreted invalidates every variable that it could modify.
"""
