"""Dataset merging and augmentation."""
