# Adam, with weight decay added to the gradient.
defaults:
  - /hydra_optim_optimizer_adam@_here_
