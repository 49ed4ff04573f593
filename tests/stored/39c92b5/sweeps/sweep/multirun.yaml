hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra_plugins.hydra_optim.HalvingSweeper
    rungs:
    - 0.25
    - 0.5
    keep: 0.5
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: INFO
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
    disable_existing_loggers: false
  job_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][%(name)s][%(levelname)s] - %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
      file:
        class: logging.FileHandler
        formatter: simple
        filename: ${hydra.runtime.output_dir}/${hydra.job.name}.log
    root:
      level: INFO
      handlers:
      - console
      - file
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    hydra_optim:
      _target_: hydra_optim.runs.sweeps.Setup
      mode: min
      seed_key: seed
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra/sweeper=halving
    - hydra.sweeper.rungs=[0.25,0.5]
    - hydra.sweeper.keep=0.5
    - hydra.sweep.dir=sweep
    - ++hydra.callbacks.hydra_optim={_target_:hydra_optim.runs.sweeps.Setup,mode:min,seed_key:'seed'}
    - hydra.mode=MULTIRUN
    - hydra.output_subdir=null
    - ++hydra.job.env_set.HYDRA_OPTIM_SEEDS=2
    - hydra.sweep.subdir=${hydra_optim_job_name:}
    task:
    - epochs=8
    - optimizer=sgd,adamw
    - optimizer.lr=1e-2,0.2
    - seed=0,1
  job:
    name: app
    chdir: null
    override_dirname: epochs=8,optimizer.lr=1e-2,0.2,optimizer=sgd,adamw,seed=0,1
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /project
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /project/conf
      schema: file
      provider: main
    - path: hydra_optim.conf
      schema: hydra-optim
      provider: hydra_optim
    - path: hydra_optim.conf
      schema: hydra-optim-sweeps
      provider: hydra_optim
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      recipe: none
      penalty: none
      clip: none
      schedule: cosine
      grouping: no_decay
      optimizer: adamw
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: default
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: halving
      hydra/launcher: basic
      hydra/output: default
  verbose: false
optimizer:
  lr: 0.001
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
  _target_: hydra_optim.grouping.options.no_decay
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
seed: 0
epochs: 8
data: lines
tags:
- seed${seed}
