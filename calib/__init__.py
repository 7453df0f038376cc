"""Datasets, synthetic parts, calibration statistics and accuracy evaluation. Edits no graph."""
