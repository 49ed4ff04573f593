"""The optimizers, and the step that adds clipping, penalties, master weights and the weight average."""
