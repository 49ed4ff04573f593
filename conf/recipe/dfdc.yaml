# @package _global_
# The DFDC winner's classifier, for a model with an `encoder`. The rate is for batch 12 on each GPU.
defaults:
  - override /optimizer: recipe_dfdc
  - override /grouping: recipe_dfdc
  - override /schedule: poly
  - override /clip: none
  - override /penalty: none
