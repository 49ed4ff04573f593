"""A model as blocks, levels and roles. Nothing here knows a learning rate."""
