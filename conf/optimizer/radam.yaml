# Rectified Adam, as torch's.
defaults:
  - /hydra_optim_optimizer_radam@_here_
