# Part of recipe=dfdc.
defaults:
  - backbone_head
  - _self_

backbone: '*encoder*'
backbone_lr_mult: 1.0
exempt_1d: false
exempt_hinted: false
