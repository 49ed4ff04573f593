# Part of recipe=vitdet.
defaults:
  - multistep
  - _self_

warmup: 0.1356%  # 250 of 184,375 updates
warmup_lr: 1.0e-7
milestones: [88.889%, 96.296%]
