# Clamps each element.
defaults:
  - /hydra_optim_clip_value@_here_
