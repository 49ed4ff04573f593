# apex's FusedAdam, without apex. It decays as AdamW does unless adam_w_mode is false.
defaults:
  - /hydra_optim_optimizer_fused_adam@_here_
