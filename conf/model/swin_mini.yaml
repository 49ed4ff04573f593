# A Swin that learns the digits in seconds on a CPU.
defaults:
  - /hydra_optim_model_timm_model@_here_
  - _self_

name: swin_tiny_patch4_window7_224
args:
  img_size: 16
  patch_size: 8
  window_size: 2
  embed_dim: 48
  depths: [2, 2]
  num_heads: [3, 6]
  drop_path_rate: 0.0
