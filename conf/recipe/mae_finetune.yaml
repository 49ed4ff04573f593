# @package _global_
# MAE's fine-tuning of ViT-B. The rate is for batch 1024.
defaults:
  - override /optimizer: recipe_mae_finetune
  - override /grouping: recipe_mae_finetune
  - override /schedule: recipe_mae_finetune
  - override /clip: none
  - override /penalty: none
