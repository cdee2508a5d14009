"""Index formulas: evaluation, validation of layouts, layout inference and code generation."""
