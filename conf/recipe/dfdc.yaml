# @package _global_
# The DFDC winner's classifier, for a model with an `encoder`. For a batch of 48: 12 on each of 4 GPUs.
# From selimsef/dfdc_deepfake_challenge, configs/b7.json.
defaults:
  - override /optimizer: recipe_dfdc
  - override /grouping: recipe_dfdc
  - override /schedule: recipe_dfdc
  - override /clip: global_norm
  - override /penalty: none
