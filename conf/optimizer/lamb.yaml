# LAMB: Adam with a trust ratio for each tensor.
defaults:
  - /hydra_optim_optimizer_lamb@_here_
