"""Each row's nearest centre: prune by bounds, screen on a lattice, decide in float64."""
