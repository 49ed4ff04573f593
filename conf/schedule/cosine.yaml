# Half a cosine, down to min_lr.
defaults:
  - /hydra_optim_schedule_cosine@_here_
