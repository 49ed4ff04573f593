# @package _global_
# SimMIM's fine-tuning of Swin-B, after `simmim_pretrain_800ep`. For a batch of 2048.
# From microsoft/Swin-Transformer, configs/simmim/simmim_finetune__swin_base__img224_window7__800ep.yaml.
defaults:
  - override /optimizer: recipe_simmim_finetune
  - override /grouping: recipe_simmim_finetune
  - override /schedule: recipe_simmim_finetune
  - override /clip: recipe_swin
  - override /penalty: none
