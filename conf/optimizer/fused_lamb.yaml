# apex's FusedLAMB, without apex.
defaults:
  - /hydra_optim_optimizer_fused_lamb@_here_
