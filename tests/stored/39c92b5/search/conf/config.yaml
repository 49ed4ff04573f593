defaults:
  - hydra_optim
  - override grouping: layer_decay
  - _self_
