# Part of recipe=simmim_finetune.
defaults:
  - cosine
  - _self_

warmup: 20%
warmup_lr: 1.0e-6
min_lr: 1.0e-6
