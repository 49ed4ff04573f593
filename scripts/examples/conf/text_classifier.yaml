defaults:
  - hydra_optim
  - override grouping: layer_decay
  - override schedule: linear
  - _self_

optimizer:
  lr: 3e-4
schedule:
  warmup: 10%

seed: 0
epochs: 3
batch_size: 16
encoder: sentence-transformers/all-MiniLM-L6-v2
packages: [asyncio, email, logging, unittest]
per_class: 120
