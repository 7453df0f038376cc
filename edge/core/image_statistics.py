"""The image-quality statistics of one frame."""

from typing import NamedTuple


class ImageStatistics(NamedTuple):
    """Values are in gray levels unless noted. The field names are stored in bundles and records."""

    brightness: float
    contrast: float
    sharpness: float  # RMS difference of adjacent pixels, as a fraction of the contrast
    blue_minus_green: float
    red_minus_green: float
    foreground: float  # fraction of the frame above its mean level
    clipped: float  # fraction of the frame that is saturated
    blank: bool
