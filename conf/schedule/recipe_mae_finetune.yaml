# Part of recipe=mae_finetune.
defaults:
  - cosine
  - _self_

warmup: 5%  # 5 of 100 epochs
warmup_lr: 0.0
min_lr: 1.0e-6
