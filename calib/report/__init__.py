"""The acceptance report, as HTML and as text."""
