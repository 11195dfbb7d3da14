"""Totals that are exact, and so the same in any order."""
