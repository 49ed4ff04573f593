# No penalty.
defaults:
  - /hydra_optim_penalty_none@_here_
