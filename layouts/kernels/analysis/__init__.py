"""Analyses that consume the simulator's events and report findings and coverage gaps."""
