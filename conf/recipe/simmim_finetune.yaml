# @package _global_
# SimMIM's fine-tuning of Swin-B. The rate is for batch 2048.
defaults:
  - override /optimizer: recipe_simmim_finetune
  - override /grouping: recipe_simmim_finetune
  - override /schedule: recipe_simmim_finetune
  - override /clip: recipe_swin
  - override /penalty: none
