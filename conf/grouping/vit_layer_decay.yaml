# Layer-wise decay, numbered as BEiT, MAE and ViTDet do.
defaults:
  - /hydra_optim_grouping_vit_layer_decay@_here_
