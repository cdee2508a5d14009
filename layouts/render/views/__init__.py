"""Views that present a result as a grid of labeled, colored cells, for the TUI and exports."""
