"""Text for results, findings, scans and audits, shared by the CLI, the TUI and exports."""
