"""Its only name has moved to `halving`."""

from hydra_optim.sweeps.halving import register_halving_sweeper as register_halving_sweeper
