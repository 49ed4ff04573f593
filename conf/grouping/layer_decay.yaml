# Layer-wise decay for any model.
defaults:
  - /hydra_optim_grouping_layer_decay@_here_
