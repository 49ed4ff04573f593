# Part of recipe=paddlevideo.
defaults:
  - global_norm
  - _self_

max_norm: 20.0
