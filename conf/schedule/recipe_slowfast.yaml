# Part of recipe=slowfast.
defaults:
  - cosine
  - _self_

warmup: 17%
