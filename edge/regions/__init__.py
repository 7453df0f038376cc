"""Splits a frame into the regions that the model inspects, and merges their results."""
