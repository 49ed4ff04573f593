# @package _global_
# Microsoft's Swin, trained from scratch. For a batch of 1024.
# From microsoft/Swin-Transformer, configs/swin/swin_tiny_patch4_window7_224.yaml.
defaults:
  - override /optimizer: recipe_swin
  - override /grouping: no_decay
  - override /schedule: recipe_swin
  - override /clip: recipe_swin
  - override /penalty: none
