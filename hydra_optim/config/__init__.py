"""Schemas, and everything that knows Hydra. Nothing here loads torch."""
