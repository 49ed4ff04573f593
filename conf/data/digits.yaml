# The handwritten digits that scikit-learn ships. Nothing is downloaded.
defaults:
  - /hydra_optim_data_digits@_here_
