# Part of recipe=simmim_finetune.
defaults:
  - adamw
  - _self_

lr: 5.0e-3
weight_decay: 0.05
base_batch_size: 2048
