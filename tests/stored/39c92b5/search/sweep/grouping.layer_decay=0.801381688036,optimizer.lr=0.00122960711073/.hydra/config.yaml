optimizer:
  lr: 0.001229607110732572
  weight_decay: 0.05
  master_weights: true
  backend: auto
  ema_decay: null
  ema_warmup: false
  base_batch_size: null
  batch_scaling: none
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  fused: null
  amsgrad: false
  _target_: hydra_optim.optimizers.options.adamw
  _partial_: true
  _convert_: all
grouping:
  exempt_1d: true
  exempt_bias: null
  exempt_norm: null
  exempt_hinted: true
  exempt_tokens: false
  exempt_keywords: null
  bn_weight_decay: null
  freeze: null
  rules: {}
  strict: true
  verify: warn
  unfreeze_every: null
  freeze_norm_stats: false
  layer_decay: 0.801381688035822
  min_scale: 0.0
  backbone: null
  layers: null
  _target_: hydra_optim.grouping.options.layer_decay
  _partial_: true
  _convert_: all
schedule:
  warmup: 0
  warmup_lr: null
  warmup_factor: 0.01
  warmup_end_lr: null
  warmup_mode: before
  warmup_shape: linear
  warmup_interval: null
  min_lr: 0.0
  shared_limits: false
  interval: step
  final_weight_decay: null
  duration: null
  _target_: hydra_optim.schedules.options.cosine
  _partial_: true
  _convert_: all
clip:
  _target_: hydra_optim.optimizers.clip.none
  _partial_: false
  _convert_: all
penalty:
  _target_: hydra_optim.optimizers.penalty.none
  _partial_: false
  _convert_: all
