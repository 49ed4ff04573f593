# Part of recipe=slowfast.
defaults:
  - backbone_head
  - _self_

backbone_lr_mult: 1.0  # BACKBONE_LR_RATIO, in the UniFormerV2 fork
bn_weight_decay: 0.0
exempt_1d: false
