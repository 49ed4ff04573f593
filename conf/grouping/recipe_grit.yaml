# Part of recipe=grit.
defaults:
  - vit_layer_decay
  - _self_

layer_decay: 0.7
exempt_1d: false
exempt_hinted: false
