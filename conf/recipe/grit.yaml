# @package _global_
# GRiT's ViT-B detector: layer decay, with every parameter decayed. For a batch of 64.
# From JialianW/GRiT, configs/GRiT_B_ObjectDet.yaml.
defaults:
  - override /optimizer: recipe_grit
  - override /grouping: recipe_grit
  - override /schedule: recipe_grit
  - override /clip: value
  - override /penalty: none
