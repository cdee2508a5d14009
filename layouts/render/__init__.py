"""Presentation of results and audits: text, grid views, exported files, HTML and SARIF."""
