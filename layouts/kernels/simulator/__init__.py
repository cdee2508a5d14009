"""SIMT abstract interpreter that runs one cluster of a PTX kernel and yields events.

It evaluates addresses, predicates and barrier states. It contains no checks, and never computes a
kernel's results.
"""
