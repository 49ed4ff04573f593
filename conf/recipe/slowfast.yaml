# @package _global_
# SlowFast's builder, with a slower backbone and no decay on BatchNorm. The rate is for batch 64.
defaults:
  - override /optimizer: recipe_slowfast
  - override /grouping: recipe_slowfast
  - override /schedule: recipe_slowfast
  - override /clip: none
  - override /penalty: none
