# LARS, as timm's.
defaults:
  - /hydra_optim_optimizer_lars@_here_
