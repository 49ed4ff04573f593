# Part of recipe=paddlevideo.
defaults:
  - multistep
  - _self_

milestones: [40%, 80%]
