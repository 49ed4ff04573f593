# Part of recipe=mae_finetune.
defaults:
  - adamw
  - _self_

lr: 2.0e-3
weight_decay: 0.05
base_batch_size: 1024
