"""The training config, and the base classes for detection and classification."""
