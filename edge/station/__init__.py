"""The line runtime: its configuration, part tracking and threads."""
