"""Arrays in, arrays out: the only Numba in the package."""
