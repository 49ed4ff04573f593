# Part of recipe=vitdet.
defaults:
  - adamw
  - _self_

lr: 1.0e-4
weight_decay: 0.1
base_batch_size: 64
