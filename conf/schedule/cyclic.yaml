# The shapes of torch's CyclicLR.
defaults:
  - /hydra_optim_schedule_cyclic@_here_
