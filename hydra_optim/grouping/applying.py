"""The earlier name of `groups`, until api.py has moved."""

from hydra_optim.grouping.groups import apply_plan, freeze_planned

__all__ = ["apply_plan", "freeze_planned"]
