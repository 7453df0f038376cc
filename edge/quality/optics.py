"""Compares frames of a reference target with those taken when the line was commissioned."""

from collections.abc import Iterable

import cv2
import numpy as np
from msgspec import Struct

from edge.core.array_types import Image
from edge.core.errors import InputError
from edge.core.image_statistics import ImageStatistics
from edge.quality.image_quality import compute_image_statistics

_ZONES_PER_AXIS = 4
_RATIO_TOLERANCES = {"brightness": 0.05, "contrast": 0.1, "sharpness": 0.1}
_COLOR_TOLERANCE_LEVELS = 3.0
_ZONE_TOLERANCE = 0.06  # of the frame's mean level
_MAX_CLIPPED_FRACTION = 0.05


class OpticsMeasurement(Struct, frozen=True):
    """The image statistics and zone levels of a reference target, averaged over its frames."""

    shape: tuple[int, int, int]  # rows, columns, channels
    measures: dict[str, float]
    zones: list[float]  # each zone's level as a fraction of the frame's, row by row

    @classmethod
    def from_frames(cls, frames: Iterable[Image]) -> "OpticsMeasurement":
        """Measure `frames` at full resolution, where a slight defocus is still visible."""
        shapes, statistics, zones = set(), [], []
        for frame in frames:
            pixels = np.atleast_3d(frame)
            shapes.add(pixels.shape)
            statistics.append(compute_image_statistics(pixels))
            levels = cv2.resize(
                pixels, (_ZONES_PER_AXIS, _ZONES_PER_AXIS), interpolation=cv2.INTER_AREA
            )
            zones.append(
                levels.reshape(_ZONES_PER_AXIS**2, -1).mean(axis=1) / max(levels.mean(), 1)
            )
        if len(shapes) > 1:
            raise InputError("the images differ in size or color mode; give those of one camera")
        means = np.mean(statistics, axis=0).round(4).tolist()
        measures = dict(zip(ImageStatistics._fields, means, strict=True))
        return cls(shapes.pop(), measures, np.mean(zones, axis=0).round(4).tolist())

    def check_usable(self) -> None:
        """Raise InputError for a blank or saturated target, which would hide a failing lamp."""
        if self.measures["blank"] or self.measures["clipped"] > _MAX_CLIPPED_FRACTION:
            raise InputError("the target is blank or saturated; correct the exposure")

    def find_failures(self, reference: "OpticsMeasurement") -> list[str]:
        """Describe each deviation from `reference`. Raises InputError if the shapes differ."""
        if self.shape != reference.shape:
            actual, expected = (
                "{1}x{0}x{2}".format(*shape) for shape in (self.shape, reference.shape)
            )
            raise InputError(
                f"the images are {actual}, and were {expected} at commissioning; "
                "give this station's images, or commission it again"
            )
        failures = []
        for name, tolerance in _RATIO_TOLERANCES.items():
            change = self.measures[name] / max(reference.measures[name], 1e-6) - 1
            if abs(change) > tolerance:
                failures.append(f"{name} {change:+.0%}")
        for color in ("blue", "red"):
            name = f"{color}_minus_green"
            change = self.measures[name] - reference.measures[name]
            if abs(change) > _COLOR_TOLERANCE_LEVELS:
                failures.append(f"{color} {change:+.1f} levels")
        changes = np.subtract(self.zones, reference.zones)
        worst_index = int(np.abs(changes).argmax())
        if abs(changes[worst_index]) > _ZONE_TOLERANCE:
            row, column = divmod(worst_index, _ZONES_PER_AXIS)
            failures.append(
                f"evenness {changes[worst_index]:+.0%} in row {row + 1}, column {column + 1}"
            )
        return failures
