"""Loads, edits, traverses, runs and compares ONNX graphs."""
