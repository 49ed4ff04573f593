"""Moved to execution.py. Delete this once task.py and tests/commands.py name that."""

from hydra_optim.runs.execution import execute, reason_for

__all__ = ["execute", "reason_for"]
