# Muon for hidden matrices, AdamW for the rest.
defaults:
  - /hydra_optim_optimizer_muon@_here_
