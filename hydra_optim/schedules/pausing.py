from hydra_optim.schedules.marks import without_earlier_stages  # noqa: F401  (until api.py has moved)
