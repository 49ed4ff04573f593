"""Choosing a learning rate, and seeing what each layer did with it."""
