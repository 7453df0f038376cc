"""The frame sizes, aspect ratios and color mode that a bundle was validated on.

Preprocessing fits any frame to the network, which then misses the defects that were cropped away,
shrunk to a pixel, or visible only in color.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import cv2
import numpy as np
from msgspec import Meta, Struct

from edge.core.array_types import Image
from edge.preprocess.letterbox import to_uint8_hwc

ColorMode = Literal["color", "gray", "any"]

# A range is widened by the square root of high / low, clipped to these factors.
_SIDE_MARGINS = (1.25, 1.5)
_ASPECT_RATIO_MARGINS = (1.1, 1.5)
_SIZE_OUTLIER_FRACTION = 0.002
_COLOR_OUTLIER_FRACTION = 0.01
_CHROMA_SAMPLES = 24  # per axis, at least
_MAX_GRAY_CHROMA = 2  # lossy codecs and YUV conversions round each channel separately
_MIN_COLOR_CHROMA = 16


def measure_chroma(image: Image) -> int:
    """Return the largest 8-bit difference of blue or red from green, on a grid of pixels."""
    if image.ndim == 2 or image.shape[2] == 1:
        return 0
    row_step, column_step = (max(side // _CHROMA_SAMPLES, 1) for side in image.shape[:2])
    blue, green, red, *_ = cv2.split(to_uint8_hwc(image[::row_step, ::column_step]))
    return int(max(cv2.norm(blue, green, cv2.NORM_INF), cv2.norm(red, green, cv2.NORM_INF)))


def infer_color_mode(chromas: Sequence[int]) -> ColorMode:
    """Return the mode of images with these chromas: "any" unless they are clear of its limit."""
    low, high = np.quantile(chromas, [_COLOR_OUTLIER_FRACTION, 1 - _COLOR_OUTLIER_FRACTION])
    if low > 2 * _MAX_GRAY_CHROMA:
        return "color"
    return "gray" if high <= _MAX_GRAY_CHROMA else "any"


class SizeRange(Struct, frozen=True):
    """Inclusive bounds on a frame's sides, in pixels, and on its width / height."""

    width: tuple[int, int]
    height: tuple[int, int]
    aspect_ratio: tuple[float, float]

    @classmethod
    def from_sizes(cls, sizes_wh: Sequence[tuple[int, int]]) -> "SizeRange":
        """Cover `sizes_wh`, with a margin for unseen frames from the same source."""
        widths, heights = np.transpose(sizes_wh)
        width, height = (
            (math.floor(low), math.ceil(high))
            for low, high in (_widen_range(sides, _SIDE_MARGINS) for sides in (widths, heights))
        )
        return cls(width, height, _widen_range(widths / heights, _ASPECT_RATIO_MARGINS))

    def contains(self, width: int, height: int) -> bool:
        """Return whether a frame of `width` x `height` pixels is within all three bounds."""
        return (
            self.width[0] <= width <= self.width[1]
            and self.height[0] <= height <= self.height[1]
            and self.aspect_ratio[0] <= width / height <= self.aspect_ratio[1]
        )

    def __str__(self) -> str:
        return "width {} to {}, height {} to {} and aspect ratio {:.2f} to {:.2f}".format(
            *self.width, *self.height, *self.aspect_ratio
        )


def _widen_range(values: Image, margins: tuple[float, float]) -> tuple[float, float]:
    fractions = [_SIZE_OUTLIER_FRACTION, 1 - _SIZE_OUTLIER_FRACTION]
    low, high = np.quantile(values, fractions, method="nearest")
    factor = np.clip(math.sqrt(high / low), *margins)
    return float(low / factor), float(high * factor)


class InputLimits(Struct, frozen=True):
    """The sizes and color mode that may pass. On a line scan they apply to tiles or crops."""

    size_ranges: Annotated[list[SizeRange], Meta(min_length=1)]  # a frame must be within one
    color_mode: ColorMode
    typical_size_wh: tuple[int, int]

    def find_violation(self, image: Image) -> str | None:
        """Describe how `image`, an OpenCV array, is outside the limits, or return None."""
        size_violation = self.find_size_violation((image.shape[1], image.shape[0]))
        return size_violation or self.find_color_violation(measure_chroma(image))

    def find_color_violation(self, chroma: int) -> str | None:
        """Describe how `chroma`, from `measure_chroma`, contradicts the mode, or return None."""
        if self.color_mode == "color" and chroma <= _MAX_GRAY_CHROMA:
            return "gray frame, expected color"
        if self.color_mode == "gray" and chroma >= _MIN_COLOR_CHROMA:
            return "color frame, expected gray"
        return None

    def find_size_violation(self, frame_wh: tuple[int, int]) -> str | None:
        """Describe how `frame_wh`, in pixels, is outside every size range, or return None."""
        width, height = frame_wh
        if any(size_range.contains(width, height) for size_range in self.size_ranges):
            return None
        expected = ", or ".join(map(str, self.size_ranges))
        return f"frame size {width}x{height}, expected {expected}"
