"""The C++ and CUDA front end: a preprocessor, a parser and an interpreter for layout code.

`includes` runs `preprocessor` and `parser` on each file to build the language-neutral AST.
`interpreter` evaluates that AST with C++'s rules for name lookup, overload resolution, templates
and objects. An unsupported construct yields an unknown value, and invalidates whatever it could
modify.
"""
