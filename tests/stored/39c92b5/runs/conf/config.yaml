defaults:
  - hydra_optim
  - _self_

optimizer: {lr: 0.02, ema_decay: 0.9}
grouping:
  rules:
    late: {match: "0.*", start: 3ep, warmup: 1ep}

seed: 0
epochs: 5
two_optimizers: false
stop_in: null
