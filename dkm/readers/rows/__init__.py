"""Sources: grids seen as rows of features, with their weights and missing values."""
