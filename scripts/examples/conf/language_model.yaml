defaults:
  - hydra_optim
  - override grouping: layer_decay
  - override clip: global_norm
  - _self_

optimizer:
  lr: 3e-3
schedule:
  warmup: 10%

seed: 0
steps: 300
eval_every: 50
batch_size: 32
context: 32
width: 64
depth: 3
