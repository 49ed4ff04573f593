"""Runs and sweeps for any Hydra app: folders, checkpoints, signals and halving, for any metric."""
