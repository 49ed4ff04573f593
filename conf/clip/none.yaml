# No clipping.
defaults:
  - /hydra_optim_clip_none@_here_
