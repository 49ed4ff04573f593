# Warm-up, stable, decay.
defaults:
  - /hydra_optim_schedule_wsd@_here_
