"""The image trainer: an app on `hydra_optim.main`, as a user's would be."""

from hydra_optim.train import options  # noqa: F401  (declares what the `_target_` paths in `models` and `data` name)
