# Part of recipe=simmim_finetune.
defaults:
  - swin_layer_decay
  - _self_

layer_decay: 0.8
