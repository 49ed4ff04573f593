# @package _global_
# Microsoft's Swin, trained from scratch. The rate is for batch 1024.
defaults:
  - override /optimizer: recipe_swin
  - override /grouping: no_decay
  - override /schedule: recipe_swin
  - override /clip: recipe_swin
  - override /penalty: none
