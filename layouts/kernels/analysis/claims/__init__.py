"""Parsing, verification and inference of claims, and fault localization for failed ones."""
