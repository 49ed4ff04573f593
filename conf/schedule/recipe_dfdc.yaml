# Part of recipe=dfdc.
defaults:
  - poly
  - _self_

duration: 100.5%  # 100,500 updates, in a run of 100,000
