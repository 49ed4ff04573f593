"""Optimizer factories, and the step that adds clipping, penalties and master weights."""
