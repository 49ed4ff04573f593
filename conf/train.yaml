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
  # The trainer writes .hydra/ and the log itself, once it knows that the folder isn't another run's.
  output_subdir: null
  sweep:
    subdir: ${hydra_optim_job_name:}
  callbacks:
    sweep_start:
      _target_: hydra_optim.train.sweeping.SweepStart
