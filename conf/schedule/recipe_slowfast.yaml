# Part of recipe=slowfast.
defaults:
  - cosine
  - _self_

warmup: 17.346939%  # 34 of 196 epochs
warmup_factor: 0.1
warmup_mode: inside
