"""Times a call, for variant selection and `bench`."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_WARM_UP_FRACTION = 0.2  # a GPU's clock rises only under load
_MIN_RUN_COUNT = 5


def measure_durations_ms(call: Callable[[], object], duration_s: float) -> NDArray[np.float64]:
    """Warm up, repeat `call` for about `duration_s` seconds, and return each call's duration."""

    def record_timestamps(min_duration_s: float) -> list[float]:
        timestamps = [time.perf_counter()]
        while len(timestamps) <= _MIN_RUN_COUNT or timestamps[-1] - timestamps[0] < min_duration_s:
            call()
            timestamps.append(time.perf_counter())
        return timestamps

    record_timestamps(duration_s * _WARM_UP_FRACTION)
    return np.diff(record_timestamps(duration_s)) * 1000
