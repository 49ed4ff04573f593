# Part of recipe=grit.
defaults:
  - cosine
  - _self_

warmup: 0.5555556%  # 1,000 of 180,000 updates
warmup_factor: 0.001
warmup_mode: inside
