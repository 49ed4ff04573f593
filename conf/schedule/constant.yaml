# The peak rate throughout.
defaults:
  - /hydra_optim_schedule_constant@_here_
