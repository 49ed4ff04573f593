# Part of recipe=slowfast.
defaults:
  - backbone_head
  - _self_

backbone_lr_mult: 0.1
bn_weight_decay: 0.0
exempt_1d: false
