"""Generation of CuTe DSL and C++ CuTe source code that constructs a sheet's values."""
