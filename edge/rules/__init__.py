"""Turns scores into a verdict, without I/O."""
