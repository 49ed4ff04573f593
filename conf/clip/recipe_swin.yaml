# Part of recipe=swin, and of the SimMIM recipes.
defaults:
  - global_norm
  - _self_

max_norm: 5.0
