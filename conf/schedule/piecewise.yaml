# A table of rates: 'schedule.steps=[[5ep,1e-4],[8ep,1e-5]]'.
defaults:
  - /hydra_optim_schedule_piecewise@_here_
