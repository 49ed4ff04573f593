# The training application.
defaults:
  - hydra_optim
  - model: swin_mini
  - data: digits
  - hydra_optim_train@train
  - override hydra/job_logging: plain
  - _self_

hydra:
  job:
    name: train
  help:
    app_name: hydra-optim-train
