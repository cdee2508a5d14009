"""The syntax of sheets, logs and pasted source code.

`splitter` finds the statements in a text, and `parser` parses the expression of each.
"""
