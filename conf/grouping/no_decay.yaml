# No weight decay for biases, norms and what the model names.
defaults:
  - /hydra_optim_grouping_no_decay@_here_
