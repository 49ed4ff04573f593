# @package _global_
# MAE's fine-tuning of ViT-B. For a batch of 1024.
# From facebookresearch/mae, FINETUNE.md and main_finetune.py.
defaults:
  - override /optimizer: recipe_mae_finetune
  - override /grouping: recipe_mae_finetune
  - override /schedule: recipe_mae_finetune
  - override /clip: none
  - override /penalty: none
