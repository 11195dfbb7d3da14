"""Searches for starting centres, on rows that one process holds."""
