# Any timm model: model.name=convnext_tiny.
defaults:
  - /hydra_optim_model_timm_model@_here_
