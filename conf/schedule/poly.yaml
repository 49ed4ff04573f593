# (1 - progress) ** power.
defaults:
  - /hydra_optim_schedule_poly@_here_
