# Limits each unit's gradient by its weights' norm (AGC).
defaults:
  - /hydra_optim_clip_adaptive@_here_
