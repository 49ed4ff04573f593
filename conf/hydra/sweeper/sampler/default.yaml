# Optuna's TPE. It has another name than `tpe`, which would replace the option of Hydra's own Optuna plugin.
_target_: optuna.samplers.TPESampler
seed: null
n_startup_trials: 5
n_ei_candidates: 24
multivariate: true
