"""Selects each INT8 scale by its quantization error on the activations at defects.

Background fills most pixels, so whole-tensor statistics would clip the few values that matter.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from calib.datasets import Sample
from edge.core.array_types import Floats
from edge.preprocess.letterbox import LetterboxTransform

DEFECT_POINT_COUNT, UNIFORM_POINT_COUNT = 16, 8
_RANGE_FACTORS = np.geomspace(1, 2, 12)
_MIN_SCALE = 2.0**-14  # below it FP16 is subnormal, which a GPU may flush to zero
_ALL_FP16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def sample_probe_points(
    sample: Sample, transform: LetterboxTransform, rng: np.random.Generator
) -> Floats:
    """Return random (x, y) points in network input pixels, mostly inside the labeled boxes."""
    boxes = np.array([[0, 0, 1, 1]] * UNIFORM_POINT_COUNT, np.float32)
    if len(sample.boxes_xyxy):
        boxes = np.vstack([boxes, rng.choice(sample.boxes_xyxy, DEFECT_POINT_COUNT)])
    boxes = transform.to_input(boxes * np.array(transform.frame_wh * 2, np.float32))
    return boxes[:, :2] + rng.random((len(boxes), 2), np.float32) * (boxes[:, 2:] - boxes[:, :2])


class Histogram:
    """A weighted histogram with one bin per FP16 value, so it needs no range in advance."""

    def __init__(self) -> None:
        self._weights = np.zeros(len(_ALL_FP16_VALUES))

    def add(self, values: Floats, weights: Floats) -> None:
        """Accumulate `values` (channel x point), with one of `weights` for each channel."""
        with np.errstate(over="ignore"):  # calibration reports an overflow with the tensor's name
            bins = values.astype(np.float16).view(np.uint16)
        np.add.at(self._weights, bins.ravel(), weights.astype(float).repeat(values.shape[1]))

    def compute_squared_error(self, scales: Floats) -> NDArray[np.float64]:
        """Return the weighted rounding and clipping error for each of `scales`."""
        used = np.flatnonzero(self._weights)
        values, steps = _ALL_FP16_VALUES[used].astype(np.float64), scales[:, None]
        errors = (values / steps).round().clip(-128, 127) * steps - values
        return errors**2 @ self._weights[used]


def compute_typical_peaks(peaks: Floats, samples: Sequence[Sample]) -> Floats:
    """Return each tensor's largest per-class median of `peaks` (image x tensor).

    Per-class medians keep a rare class from being clipped as an outlier.
    """
    class_ids = [sample.class_ids.tolist() or [-1] for sample in samples]
    masks = ([class_id in ids for ids in class_ids] for class_id in set().union(*class_ids))
    medians = [np.median(peaks[mask], axis=0) for mask in masks]
    return np.max(medians, axis=0)


def select_scale(typical_peak: float, histograms: Sequence[Histogram]) -> float:
    """Return the scale of least error among those that cover 1 to 2 times `typical_peak`."""
    scales = round_scales_to_fp16(typical_peak / 127 * _RANGE_FACTORS)
    errors = sum(histogram.compute_squared_error(scales) for histogram in histograms)
    return float(scales[np.argmin(errors)])


def round_scales_to_fp16(scales: NDArray[np.floating]) -> Floats:
    """Round `scales` to normal FP16 values, so that every graph variant has the same scales."""
    return np.maximum(scales, _MIN_SCALE).astype(np.float16).astype(np.float32)
