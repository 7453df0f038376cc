"""Value types and pure functions that every other package may import."""
