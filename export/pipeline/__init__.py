"""The `build` and `diff` pipelines."""
