# Part of recipe=paddlevideo.
defaults:
  - l2
  - _self_

coeff: 1.0e-4
