# RMSprop, as torch's.
defaults:
  - /hydra_optim_optimizer_rmsprop@_here_
