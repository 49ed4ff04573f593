# SGD with momentum; also Paddle's Momentum.
defaults:
  - /hydra_optim_optimizer_sgd@_here_
