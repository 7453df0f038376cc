"""Backend-specific graph layouts, checks and serialization."""
