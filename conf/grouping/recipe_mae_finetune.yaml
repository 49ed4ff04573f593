# Part of recipe=mae_finetune.
defaults:
  - vit_layer_decay
  - _self_

layer_decay: 0.65
