# Adds coeff * w to the gradient.
defaults:
  - /hydra_optim_penalty_l2@_here_
