# Part of recipe=vitdet.
defaults:
  - multistep
  - _self_

warmup: 0.135593%  # 250 of 184,375 updates
warmup_lr: 1.0e-7
milestones: [88.888949%, 96.296136%]  # updates 163,889 and 177,546
