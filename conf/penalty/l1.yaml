# Adds coeff * sign(w) to the gradient.
defaults:
  - /hydra_optim_penalty_l1@_here_
