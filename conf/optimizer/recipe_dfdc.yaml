# Part of recipe=dfdc.
defaults:
  - sgd
  - _self_

lr: 0.01
nesterov: true
weight_decay: 1.0e-4
base_batch_size: 48
