"""CuTe's C++ and DSL libraries as the interpreter sees them.

Most calls are translated to sheet expressions, so that a name has the same meaning in a source file
as in a sheet.
"""
