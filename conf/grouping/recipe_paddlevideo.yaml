# Part of recipe=paddlevideo.
defaults:
  - no_decay
  - _self_

exempt_1d: false
exempt_hinted: false
exempt_keywords: null  # its no_weight_decay_name
bn_weight_decay: 0.0
rules:
  head_weight: {role: head, match: '*weight', lr_mult: 5.0, optional: true}
  head_bias: {role: head, match: '*bias', lr_mult: 10.0, weight_decay: 0.0, optional: true}
