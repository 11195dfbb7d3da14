"""Arrays and datasets: what their conventions say about features, coordinates and IDs."""
