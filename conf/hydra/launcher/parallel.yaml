# Several jobs at once on this machine; they share out its cores and GPUs. Needs the extra `joblib`.
defaults:
  - joblib
  - _self_

n_jobs: 2
batch_size: 1
