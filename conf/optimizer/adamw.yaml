# Adam with decoupled weight decay.
defaults:
  - /hydra_optim_optimizer_adamw@_here_
