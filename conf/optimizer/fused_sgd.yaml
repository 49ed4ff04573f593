# apex's FusedSGD, without apex.
defaults:
  - /hydra_optim_optimizer_fused_sgd@_here_
