# One rate for the backbone, another for the head.
defaults:
  - /hydra_optim_grouping_backbone_head@_here_
