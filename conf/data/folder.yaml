# Your images, one folder a class: data.root=PATH.
defaults:
  - /hydra_optim_data_folder@_here_
