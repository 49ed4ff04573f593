# Adafactor, as torch's.
defaults:
  - /hydra_optim_optimizer_adafactor@_here_
