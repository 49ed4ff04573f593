# One entry, `- hydra_optim`, mounts all of these in your defaults list.
defaults:
  - optimizer: adamw
  - grouping: no_decay
  - schedule: cosine
  - clip: none
  - penalty: none
  - recipe: none
