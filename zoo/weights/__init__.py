"""Pretrained weights and Ultralytics `.pt` files."""
