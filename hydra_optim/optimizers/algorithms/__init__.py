"""One file an algorithm: its state, its update with torch's operations, and its Triton kernel. See `base.py`."""

from hydra_optim.upgrades.old_classes import old_classes_in

__getattr__ = old_classes_in(__name__)
