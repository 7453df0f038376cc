"""Prepares a source model for deployment: metadata, input folding, resizing and stages."""
