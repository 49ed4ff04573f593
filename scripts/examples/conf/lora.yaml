defaults:
  - hydra_optim
  - override schedule: linear
  - override clip: global_norm
  - _self_

optimizer:
  lr: 3e-4
  weight_decay: 0
grouping:
  rules:
    b:  # LoRA+ gives the second matrix of each adapter a higher learning rate
      match: "*.lora_B.*"
      lr_mult: 4

seed: 0
epochs: 3
batch_size: 8
samples: 128
model: HuggingFaceTB/SmolLM2-135M-Instruct
layers: null  # a number keeps only that many, for a quick try
