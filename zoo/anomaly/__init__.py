"""Anomaly detection from good images alone, by distance to a memory bank of their patches."""
