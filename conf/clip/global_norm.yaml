# Limits the norm of all gradients together.
defaults:
  - /hydra_optim_clip_global_norm@_here_
