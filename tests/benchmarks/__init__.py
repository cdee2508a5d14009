"""Performance benchmarks, and comparisons of the models with measurements on a GPU."""
