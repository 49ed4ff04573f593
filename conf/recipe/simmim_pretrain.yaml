# @package _global_
# SimMIM's pre-training of Swin-B. The rate is for batch 2048.
defaults:
  - override /optimizer: recipe_simmim_pretrain
  - override /grouping: no_decay
  - override /schedule: recipe_simmim_pretrain
  - override /clip: recipe_swin
  - override /penalty: none
