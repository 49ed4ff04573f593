# Part of recipe=paddlevideo.
defaults:
  - multistep
  - _self_

milestones: [40%, 80%]  # epochs 20 and 40 of 50
