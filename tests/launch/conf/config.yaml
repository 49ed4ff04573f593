defaults:
  - hydra_optim
  - _self_

seed: 0
epochs: 2
