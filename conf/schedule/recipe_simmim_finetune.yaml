# Part of recipe=simmim_finetune.
defaults:
  - cosine
  - _self_

warmup: 20%  # 20 of 100 epochs
warmup_lr: 1.0e-6
min_lr: 1.0e-6
shared_limits: true
