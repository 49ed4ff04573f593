# Optuna's search, which stops hopeless trials early and can be resumed or joined. Needs the extra `optuna`.
defaults:
  - sampler: default
  - _self_

_target_: hydra_plugins.hydra_optim.SearchSweeper
_recursive_: false
n_trials: 20  # in all, over every launch
n_jobs: null  # workers; null is the launcher's n_jobs, or 1
prune: null  # null is true where the app can pause
rungs: [0.22, 0.44, 0.67]  # the shares of a run at which a trial may be stopped
keep: 0.5  # the share of the trials that goes on from each rung
max_failure_rate: 1.0  # a worker gives up when a larger share of its trials has failed
storage: null  # a database's URL, in place of a file in the sweep's folder
study_name: null
direction: null  # it follows from the app's mode
custom_search_space: null  # the path of a function(cfg, trial) that suggests more values
sampler:
  seed: 0
params:
  grouping.layer_decay: interval(0.5, 1.0)
  optimizer.lr: tag(log, interval(1e-4, 1e-2))
