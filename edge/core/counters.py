"""Arithmetic on counters that wrap around."""

ID_MODULUS = 2**32


def subtract_modular(count: int, reference: int, modulus: int = ID_MODULUS) -> int:
    """Return `count` - `reference` for counters that wrap at `modulus`. It may be negative."""
    return (count - reference + modulus // 2) % modulus - modulus // 2
