# A straight line to min_lr, or alpha * t + beta.
defaults:
  - /hydra_optim_schedule_linear@_here_
