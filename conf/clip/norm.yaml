# Limits the norm of each tensor's gradient.
defaults:
  - /hydra_optim_clip_norm@_here_
