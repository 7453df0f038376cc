"""Exact rewrites of a float graph. Each matches by structure, never by tensor name."""
