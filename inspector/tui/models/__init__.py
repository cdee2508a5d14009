"""The state and logic behind the screens. Nothing here uses a widget."""
