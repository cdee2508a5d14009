"""The hardware cost of memory accesses, and the search for the cheapest layout."""
