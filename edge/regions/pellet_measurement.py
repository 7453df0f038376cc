"""Measures each pellet's size, dark spots and color."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from edge.core.array_types import Image
from edge.regions.protocol import MeasuredObject

_MAX_SPOT_LEVEL_RATIO = 0.7  # of the surrounding level
_SURROUND_KERNEL = np.ones((15, 15), np.uint8)
_MIN_SURROUND_RATIO = 0.8  # of the pellet's mean level, so that a wide spot is found too
_RIM_KERNEL = np.ones((7, 7), np.uint8)  # the shaded rim is not a spot
_MIN_SPOT_AREA_PX = 2


class Pellet(MeasuredObject):
    """A pellet in the scan report. The field names are its JSON keys."""

    length_mm: float
    width_mm: float
    size_ratio: float  # length over width
    spots: int
    largest_spot_mm: float  # the diameter of a disk of equal area
    colour_difference: float  # CIE76


class PelletMeasurement(NamedTuple):
    """Lengths are in pixels, and the center is relative to the measured patch."""

    center_x: float
    center_y: float
    length: float
    width: float
    spot_areas: list[int]
    bgr: tuple[float, ...]


def measure_pellet(patch: Image, background: int) -> PelletMeasurement:
    """Measure the largest object in `patch` that differs from the gray level `background`."""
    gray = cv2.cvtColor(patch, cv2.COLOR_BGR2GRAY) if patch.ndim == 3 else patch
    difference = cv2.absdiff(gray, np.full_like(gray, background))
    _, foreground = cv2.threshold(difference, 0, 255, cv2.THRESH_OTSU)
    contours, _ = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = cv2.convexHull(max(contours, key=cv2.contourArea))
    body = cv2.erode(cv2.fillConvexPoly(np.zeros_like(foreground), hull, (255,)), _RIM_KERNEL)
    min_surround = np.uint8(_MIN_SURROUND_RATIO * cv2.mean(gray, body)[0])
    surround = np.maximum(cv2.morphologyEx(gray, cv2.MORPH_CLOSE, _SURROUND_KERNEL), min_surround)
    dark = cv2.compare(gray, cv2.convertScaleAbs(surround, alpha=_MAX_SPOT_LEVEL_RATIO), cv2.CMP_LT)
    spots, spot_areas = cv2.bitwise_and(dark, body), []
    if cv2.countNonZero(spots):
        spot_areas = cv2.connectedComponentsWithStats(spots)[2][1:, cv2.CC_STAT_AREA].tolist()
    # Fit an ellipse by its second moments: a round pellet has no stable bounding box.
    moments = cv2.moments(hull)
    area = max(moments["m00"], 1)
    mean = (moments["mu20"] + moments["mu02"]) / 2
    spread = math.hypot(moments["mu20"] - mean, moments["mu11"])
    length, width = (4 * math.sqrt(max(mean + s, 0) / area) + 1 for s in (spread, -spread))
    blue, green, red, _ = cv2.mean(patch, cv2.subtract(body, spots))
    return PelletMeasurement(
        moments["m10"] / area,
        moments["m01"] / area,
        length,
        width,
        [spot_area for spot_area in spot_areas if spot_area >= _MIN_SPOT_AREA_PX],
        (blue, green, red) if patch.ndim == 3 else (blue,) * 3,
    )


def compute_color_differences(
    colors_bgr: Sequence[Sequence[float]], reference_rgb: Sequence[float] | None
) -> list[float]:
    """Return each color's CIE76 distance from `reference_rgb`, or else from their median."""
    if not colors_bgr:
        return []
    colors = _to_lab(colors_bgr)
    reference = _to_lab([reference_rgb[::-1]]) if reference_rgb else np.median(colors, axis=0)
    differences: list[float] = np.linalg.norm(colors - reference, axis=1).tolist()
    return differences


def _to_lab(colors_bgr: Sequence[Sequence[float]]) -> Image:
    return cv2.cvtColor(np.array([colors_bgr], np.float32) / 255, cv2.COLOR_BGR2Lab)[0]
