# @package _global_
# ViTDet-B as published. The rate is for batch 64.
defaults:
  - override /optimizer: recipe_vitdet
  - override /grouping: recipe_vitdet
  - override /schedule: recipe_vitdet
  - override /clip: none
  - override /penalty: none
