"""The changes that the audit log records: thresholds, review decisions, optics and users."""
