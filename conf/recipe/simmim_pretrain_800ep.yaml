# @package _global_
# SimMIM's 800-epoch pre-training of Swin-B. For a batch of 2048.
# From microsoft/Swin-Transformer, configs/simmim/simmim_pretrain__swin_base__img192_window6__800ep.yaml.
defaults:
  - override /optimizer: recipe_simmim_pretrain_800ep
  - override /grouping: no_decay
  - override /schedule: recipe_simmim_pretrain_800ep
  - override /clip: recipe_swin
  - override /penalty: none
