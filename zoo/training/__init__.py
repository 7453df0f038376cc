"""The trainer, checkpoints, ONNX export and the entry point."""
