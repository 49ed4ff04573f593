# One rise and one fall, as torch's OneCycleLR.
defaults:
  - /hydra_optim_schedule_one_cycle@_here_
