"""Sheets: texts of definitions and checks, whose statements are evaluated on demand."""
