# Part of recipe=grit.
defaults:
  - adamw
  - _self_

lr: 8.0e-5
weight_decay: 0.05
