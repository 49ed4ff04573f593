# Any optimizer in timm's registry: optimizer.name=adamp.
defaults:
  - /hydra_optim_optimizer_timm@_here_
