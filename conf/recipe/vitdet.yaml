# @package _global_
# ViTDet-B with Mask R-CNN. For a batch of 64.
# From facebookresearch/detectron2, projects/ViTDet/configs/COCO/mask_rcnn_vitdet_b_100ep.py.
defaults:
  - override /optimizer: recipe_vitdet
  - override /grouping: recipe_vitdet
  - override /schedule: recipe_vitdet
  - override /clip: none
  - override /penalty: none
