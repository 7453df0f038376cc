"""Exports reviewed frames as a dataset, and replays stored frames through a candidate bundle."""
