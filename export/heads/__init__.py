"""Matches a model's postprocessing subgraph to a head family."""
