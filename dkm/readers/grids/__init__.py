"""N-D arrays that are read a box at a time, one kind for each place that they are kept."""
