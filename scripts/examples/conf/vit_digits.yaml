# A config for hydra-optim-train: a tiny ViT, trained from scratch on about 540 of the digits.
defaults:
  - train
  - override model: vit_mini
  - override grouping: layer_decay
  - _self_

data:
  val_fraction: 0.3
  test_fraction: 0.4
schedule:
  warmup: 10%
train:
  epochs: 9
  checkpoint_every: 100%
