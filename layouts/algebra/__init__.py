"""The layout algebra. The CuTe DSL computes each result, and its defining law is checked here."""
