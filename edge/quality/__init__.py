"""Image statistics, their limits, and the optics check."""
