# A config for hydra-optim-train: DINOv2-small, fine-tuned on about 320 of the digits. It needs transformers.
defaults:
  - train
  - override model: custom
  - override grouping: layer_decay
  - _self_

model:
  _target_: transformers.AutoModelForImageClassification.from_pretrained
  pretrained_model_name_or_path: facebook/dinov2-small
  num_labels: 10
data:
  image_size: 28
  val_fraction: 0.2
  test_fraction: 0.622
optimizer:
  lr: 2e-4
schedule:
  warmup: 10%
train:
  epochs: 9
  checkpoint_every: 100%
