# Part of recipe=simmim_pretrain.
defaults:
  - cosine
  - _self_

warmup: 10%
warmup_lr: 4.0e-6
min_lr: 4.0e-5
