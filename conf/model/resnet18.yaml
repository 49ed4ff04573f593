# ResNet-18 with ImageNet weights.
defaults:
  - /hydra_optim_model_timm_model@_here_
  - _self_

name: resnet18.a1_in1k
pretrained: true
