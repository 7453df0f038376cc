"""The TensorRT backend. Importing this package does not import TensorRT."""
