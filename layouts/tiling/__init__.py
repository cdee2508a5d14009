"""Mappings that are not shape:stride layouts: cuTile's tile views, and launch orders."""
