"""Carrying stages out on a model: which parameters get gradients, and which norm layers keep their statistics."""
