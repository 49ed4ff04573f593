# One group, with no exemptions.
defaults:
  - /hydra_optim_grouping_none@_here_
