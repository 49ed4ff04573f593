# Falls when a metric stalls.
defaults:
  - /hydra_optim_schedule_plateau@_here_
