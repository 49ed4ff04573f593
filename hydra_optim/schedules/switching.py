from hydra_optim.schedules.stages import ddp_allows_unused, start_stages  # noqa: F401  (until api.py has moved)
