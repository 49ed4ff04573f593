# Part of recipe=vitdet.
defaults:
  - vit_layer_decay
  - _self_

layer_decay: 0.7
exempt_1d: false
exempt_norm: true
exempt_hinted: false
exempt_keywords: pos_embed
