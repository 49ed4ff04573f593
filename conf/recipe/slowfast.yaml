# @package _global_
# SlowFast 8x8 R50 on Kinetics, with no weight decay on BatchNorm. For a batch of 64.
# From facebookresearch/SlowFast, configs/Kinetics/SLOWFAST_8x8_R50.yaml.
defaults:
  - override /optimizer: recipe_slowfast
  - override /grouping: recipe_slowfast
  - override /schedule: recipe_slowfast
  - override /clip: none
  - override /penalty: none
