defaults:
  - hydra_optim
  - _self_

optimizer:
  lr: 1e-2
schedule:
  warmup: 1ep

seed: 0
epochs: 10
