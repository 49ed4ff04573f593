# Successive halving over the usual grid: every setting runs a short way, and only the best go on.
_target_: hydra_plugins.hydra_optim.HalvingSweeper
rungs: [0.22, 0.44, 0.67]  # the shares of a run at which settings are compared
keep: 0.334  # the share of the settings that goes on from each rung
params: null  # as for Hydra's basic sweeper
