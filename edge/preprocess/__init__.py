"""The preprocessing spec, the letterbox transform and the input crop."""
