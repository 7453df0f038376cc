"""Exact (Clopper-Pearson) confidence bounds on an error rate."""

import numpy as np
from msgspec import Struct

CONFIDENCE = 0.95  # of each bound alone
_BISECTION_COUNT = 40


class ErrorRate(Struct, frozen=True):
    """`errors` among `parts`. The rates are fractions, and the field names are JSON keys."""

    errors: int
    parts: int
    rate: float | None  # None with no parts
    lower_bound: float
    upper_bound: float

    @classmethod
    def from_counts(cls, error_count: int, part_count: int) -> ErrorRate:
        rate = error_count / part_count if part_count else None
        lower_bound = 1 - _compute_upper_bound(part_count - error_count, part_count)
        upper_bound = _compute_upper_bound(error_count, part_count)
        return cls(error_count, part_count, rate, lower_bound, upper_bound)


def _compute_upper_bound(count: int, total: int) -> float:
    """Return the rate at which `count` or fewer of `total` has the probability 1 - CONFIDENCE."""
    counts = np.arange(count + 1)
    log_coefficients = np.cumsum(np.log([1, *((total - counts[:-1]) / counts[1:])]))
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_COUNT):
        rate = (low + high) / 2
        log_terms = log_coefficients + counts * np.log(rate) + (total - counts) * np.log1p(-rate)
        low, high = (rate, high) if np.exp(log_terms).sum() > 1 - CONFIDENCE else (low, rate)
    return high
