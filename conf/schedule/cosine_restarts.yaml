# Half cosines, one after another.
defaults:
  - /hydra_optim_schedule_cosine_restarts@_here_
