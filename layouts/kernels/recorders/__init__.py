"""Code that runs a user's script in a child process and records its kernels and launches.

It runs in the user's Python, which has the DSL but neither this project nor its dependencies. These
modules therefore import only one another (by relative imports), the standard library and the DSL,
and they report with the record types of `protocol`.
"""
