# Part of recipe=paddlevideo.
defaults:
  - sgd
  - _self_

lr: 0.02
master_weights: true
base_batch_size: 128
