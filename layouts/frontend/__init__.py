"""Evaluation of the layouts in C++, Python and TTGIR files, without compiling or running them.

`loader.scan_file` is the entry point. `interpreter` is the language-neutral partial evaluator,
`cute` models CuTe's library, `base_interpreter` combines the two, and `cpp` and `python` each add a
parser and the semantics of one language.
"""
