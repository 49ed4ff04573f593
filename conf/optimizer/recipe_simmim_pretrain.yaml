# Part of recipe=simmim_pretrain.
defaults:
  - adamw
  - _self_

lr: 8.0e-4
weight_decay: 0.05
base_batch_size: 2048
