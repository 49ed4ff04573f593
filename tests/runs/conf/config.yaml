defaults:
  - hydra_optim
  - _self_

optimizer:
  lr: 0.02

seed: 0
epochs: 4
patience: null
workers: 0
data: {name: lines}
# A path that differs in every job and at every launch must not make it another run.
notes: ${hydra:runtime.output_dir}/${now:%f}
