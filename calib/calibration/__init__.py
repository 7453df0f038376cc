"""Image selection, per-image statistics and activation ranges."""
