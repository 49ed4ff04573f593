defaults:
  - hydra_optim
  - override grouping: layer_decay
  - override schedule: linear
  - _self_

optimizer:
  lr: 0.02
grouping:
  layer_decay: 0.5

seed: 7
epochs: 3
