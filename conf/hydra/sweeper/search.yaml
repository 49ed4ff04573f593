# Optuna's search for the layer decay and the learning rate with the best metric. Needs the extra `optuna`.
defaults:
  - optuna
  - _self_

n_trials: 20
n_jobs: 1
max_failure_rate: 1.0  # a trial that diverges doesn't end the search
sampler:
  seed: 0
params:
  grouping.layer_decay: interval(0.5, 1.0)
  optimizer.lr: tag(log, interval(1e-4, 1e-2))
