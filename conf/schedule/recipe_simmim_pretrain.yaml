# Part of recipe=simmim_pretrain.
defaults:
  - cosine
  - _self_

warmup: 10%  # 10 of 100 epochs
warmup_lr: 4.0e-6
warmup_mode: jump
min_lr: 4.0e-5
