"""Seeded generators of labeled, simulated part images."""
