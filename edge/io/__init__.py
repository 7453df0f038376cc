"""Atomic writes, hashing, image and text files, prefetching and logging."""
