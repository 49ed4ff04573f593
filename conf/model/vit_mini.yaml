# A ViT that learns the digits in seconds on a CPU.
defaults:
  - /hydra_optim_model_timm_model@_here_
  - _self_

name: vit_tiny_patch16_224
args:
  img_size: 16
  patch_size: 8
  embed_dim: 64
  depth: 4
  num_heads: 4
