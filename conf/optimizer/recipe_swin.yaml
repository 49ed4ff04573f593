# Part of recipe=swin.
defaults:
  - adamw
  - _self_

lr: 1.0e-3
weight_decay: 0.05
base_batch_size: 1024
