"""Triton and Gluon layouts. Each encoding defines the bases of a linear layout."""
