"""Content hashes."""

import hashlib


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 digest of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()
