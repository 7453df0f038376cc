"""The state of a line scan across consecutive blocks, and its position report."""
