# Part of recipe=simmim_pretrain_800ep.
defaults:
  - multistep
  - _self_

warmup: 1.25%  # 10 of 800 epochs
warmup_lr: 2.0e-6
milestones: [87.5%]  # epoch 700
