# Times gamma after each `every`.
defaults:
  - /hydra_optim_schedule_step@_here_
