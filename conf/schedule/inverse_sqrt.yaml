# The inverse square root of time.
defaults:
  - /hydra_optim_schedule_inverse_sqrt@_here_
