# Layer-wise decay, numbered as SimMIM does.
defaults:
  - /hydra_optim_grouping_swin_layer_decay@_here_
