"""Production records: each part's verdict, and the audit log."""
