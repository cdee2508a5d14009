"""The tape that records which input elements each value depends on, and queries on it."""
