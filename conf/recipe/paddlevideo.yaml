# @package _global_
# PaddleVideo's TSM: Momentum, an L2 penalty, a faster head and a global clip. For a batch of 128.
# From PaddlePaddle/PaddleVideo, configs/recognition/tsm/tsm_k400_frames.yaml, and TSM's model code.
defaults:
  - override /optimizer: recipe_paddlevideo
  - override /grouping: recipe_paddlevideo
  - override /schedule: recipe_paddlevideo
  - override /clip: recipe_paddlevideo
  - override /penalty: recipe_paddlevideo
