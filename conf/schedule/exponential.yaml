# gamma ** (t / every).
defaults:
  - /hydra_optim_schedule_exponential@_here_
