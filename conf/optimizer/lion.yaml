# Lion, as timm's.
defaults:
  - /hydra_optim_optimizer_lion@_here_
