"""MMA and copy atoms, tiled atoms, thread partitions and layout conversions."""
