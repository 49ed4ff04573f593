"""Schedules: curves, and the one scheduler that applies them."""
