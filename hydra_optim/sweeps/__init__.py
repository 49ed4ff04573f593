"""Sweeps: their jobs' results, the ranking, and successive halving. Nothing here loads torch."""
