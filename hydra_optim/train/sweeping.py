"""The `multirun.yaml` of the first release's sweeps names this `_target_`. `hydra_optim.main` now does its work."""

from hydra.experimental.callback import Callback


class SweepStart(Callback):
    pass
