# Part of recipe=swin.
defaults:
  - cosine
  - _self_

warmup: 6.666667%  # 20 of 300 epochs
warmup_lr: 1.0e-6
min_lr: 1.0e-5
