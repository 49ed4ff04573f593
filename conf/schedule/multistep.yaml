# Times gamma at each milestone.
defaults:
  - /hydra_optim_schedule_multistep@_here_
