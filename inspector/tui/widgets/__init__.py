"""The widgets that the screens are composed of, with their rendering and sizing."""
