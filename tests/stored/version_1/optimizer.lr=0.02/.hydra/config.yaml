optimizer:
  lr: 0.02
  weight_decay: 0.05
  master_weights: true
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
  exempt_keywords: null
  bn_weight_decay: null
  freeze: null
  rules: {}
  strict: true
  layer_decay: 0.75
  min_scale: 0.0
  backbone: null
  layers: null
  _target_: hydra_optim.grouping.options.vit_layer_decay
  _partial_: true
  _convert_: all
schedule:
  warmup: 0
  warmup_lr: null
  min_lr: 0.0
  interval: step
  final_weight_decay: null
  duration: null
  _target_: hydra_optim.schedules.options.cosine
  _partial_: true
  _convert_: all
clip:
  max_norm: 1.0
  norm_type: 2.0
  _target_: hydra_optim.optimizers.clip.global_norm
  _partial_: false
  _convert_: all
penalty:
  _target_: hydra_optim.optimizers.penalty.none
  _partial_: false
  _convert_: all
model:
  name: vit_tiny_patch16_224
  pretrained: false
  checkpoint: null
  args:
    img_size: 16
    patch_size: 8
    embed_dim: 8
    depth: 1
    num_heads: 4
    qkv_bias: false
  _target_: hydra_optim.train.models.timm_model
  _partial_: true
  _convert_: all
data:
  image_size: null
  val_fraction: 0.2
  split_seed: 0
  _target_: hydra_optim.train.data.digits
  _partial_: true
  _convert_: all
train:
  epochs: 2
  batch_size: 288
  accumulate: 1
  label_smoothing: 0.1
  mixup: 0.0
  precision: fp32
  device: cpu
  threads: null
  compile: false
  strategy: auto
  seed: 0
  resume: null
  checkpoint_every: 1ep
  log_every: 50
  tensorboard: false
