# Part of recipe=slowfast.
defaults:
  - sgd
  - _self_

lr: 0.1
nesterov: true
weight_decay: 1.0e-4
base_batch_size: 64
