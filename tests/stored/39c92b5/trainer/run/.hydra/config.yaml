optimizer:
  lr: 0.02
  weight_decay: 0.0
  master_weights: true
  backend: auto
  ema_decay: 0.5
  ema_warmup: false
  base_batch_size: null
  batch_scaling: none
  momentum: 0.9
  nesterov: false
  dampening: 0.0
  fused: null
  _target_: hydra_optim.optimizers.options.sgd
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
  rules:
    late:
      match: layer4
      start: 3
      warmup: 2
    later:
      match: layer1
      start: 2ep
  strict: true
  verify: warn
  unfreeze_every: null
  freeze_norm_stats: true
  _target_: hydra_optim.grouping.options.no_decay
  _partial_: true
  _convert_: all
schedule:
  warmup: 2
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
model:
  name: test_resnet
  pretrained: false
  checkpoint: null
  args:
    channels:
    - 4
    - 4
    - 4
    - 4
    stem_width: 4
  _target_: hydra_optim.train.models.timm_model
  _partial_: true
  _convert_: all
data:
  image_size: 16
  val_fraction: 0.1
  test_fraction: 0.7
  split_seed: 0
  _target_: hydra_optim.train.data.digits
  _partial_: true
  _convert_: all
train:
  epochs: 3
  batch_size: 36
  accumulate: 2
  label_smoothing: 0.1
  mixup: 0.2
  cutmix: 0.0
  patience: null
  test: false
  export: false
  precision: fp32
  device: cpu
  threads: null
  compile: false
  strategy: auto
  seed: 0
  resume: null
  checkpoint_every: 1ep
  log_every: 3
  tensorboard: false
