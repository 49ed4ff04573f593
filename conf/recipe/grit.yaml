# @package _global_
# GRiT and Detic on detectron2: layer decay with every tensor decayed. The rate is for batch 64.
defaults:
  - override /optimizer: recipe_grit
  - override /grouping: recipe_grit
  - override /schedule: recipe_grit
  - override /clip: global_norm
  - override /penalty: none
