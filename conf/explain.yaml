# Takes the same overrides as training, and shows what it would do.
defaults:
  - train
  - hydra_optim_explain@explain
  - _self_

hydra:
  job:
    name: explain
  help:
    app_name: hydra-optim-explain
  # Standard output is kept for the answer.
  hydra_logging:
    handlers:
      console:
        stream: ext://sys.stderr
  job_logging:
    handlers:
      console:
        stream: ext://sys.stderr
