# @package _global_
# SimMIM's 100-epoch pre-training of Swin-B. For a batch of 2048.
# From microsoft/SimMIM, configs/swin_base__100ep/simmim_pretrain__swin_base__img192_window6__100ep.yaml.
defaults:
  - override /optimizer: recipe_simmim_pretrain
  - override /grouping: no_decay
  - override /schedule: recipe_simmim_pretrain
  - override /clip: recipe_swin
  - override /penalty: none
