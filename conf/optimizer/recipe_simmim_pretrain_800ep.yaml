# Part of recipe=simmim_pretrain_800ep.
defaults:
  - adamw
  - _self_

lr: 4.0e-4
weight_decay: 0.05
base_batch_size: 2048
