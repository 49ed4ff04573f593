# Part of recipe=grit.
defaults:
  - cosine
  - _self_

warmup: 1%
