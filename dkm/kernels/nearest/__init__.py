"""Each row's nearest centre: prune by bounds, screen in int16, recheck in float64."""
