"""Independent references for expected values: brute force, g++ with CuTe, and the DSL."""
