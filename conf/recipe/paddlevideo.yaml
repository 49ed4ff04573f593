# @package _global_
# PaddleVideo's builder: Momentum, an L2 penalty and a global clip. The rate is for batch 128.
defaults:
  - override /optimizer: recipe_paddlevideo
  - override /grouping: recipe_paddlevideo
  - override /schedule: recipe_paddlevideo
  - override /clip: recipe_paddlevideo
  - override /penalty: recipe_paddlevideo
