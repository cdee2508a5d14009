"""Data race detection by happens-before analysis, and the diagnostics for each race."""
