"""Declaring options and reading configs. Nothing here loads torch."""
