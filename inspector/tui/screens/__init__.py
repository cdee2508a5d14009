"""The screens and dialogs of the TUI, and the commands that they run."""
