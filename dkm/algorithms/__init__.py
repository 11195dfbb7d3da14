"""Lloyd, MacQueen and Hartigan-Wong, as generators of passes."""
