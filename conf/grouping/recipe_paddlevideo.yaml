# Part of recipe=paddlevideo.
defaults:
  - no_decay
  - _self_

exempt_1d: false
exempt_hinted: false
exempt_keywords: null  # its no_weight_decay_name
