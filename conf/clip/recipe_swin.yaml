# Part of recipe=swin, simmim_pretrain and simmim_finetune.
defaults:
  - global_norm
  - _self_

max_norm: 5.0
