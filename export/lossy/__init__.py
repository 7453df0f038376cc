"""Lossy optimizations that need no retraining. Each is kept only if the accuracy gate passes."""
