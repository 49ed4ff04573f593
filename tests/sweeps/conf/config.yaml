# No config groups: composing them is most of a small job's time.
x: a
seed: 0
epochs: 2
workers: 0
data: {name: lines}
train:
  seed: ${seed}
tags: ['seed${seed}', {run: 'run_${seed}'}]
