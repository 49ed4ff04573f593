# Adam with Nesterov momentum, as torch's.
defaults:
  - /hydra_optim_optimizer_nadam@_here_
