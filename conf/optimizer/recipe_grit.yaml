# Part of recipe=grit.
defaults:
  - adamw
  - _self_

lr: 8.0e-5
weight_decay: 1.0e-4
base_batch_size: 64
