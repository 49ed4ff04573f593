# One Slurm job for each point, which saves and requeues when pre-empted. Needs the extra `submitit`.
defaults:
  - submitit_slurm
  - _self_

timeout_min: 240
gpus_per_node: 1
cpus_per_task: 8
max_num_timeout: 20
signal_delay_s: 120
