name: optuna
best_params:
  grouping.layer_decay: 0.801381688035822
  optimizer.lr: 0.001229607110732572
best_value: 0.001229607110732572
