"""Turns the frame of a good, centered part into frames that must not pass, with no known defect."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from edge.core.array_types import Image


def scale_part(frame: Image, x_scale: float, y_scale: float) -> Image:
    """Return `frame` scaled about its center, with its border repeated."""
    size_wh, scales = frame.shape[1::-1], np.array([x_scale, y_scale])
    matrix = np.column_stack([np.diag(scales), (1 - scales) * size_wh / 2])
    return cv2.warpAffine(frame, matrix, size_wh, borderMode=cv2.BORDER_REPLICATE)


def duplicate_part(frame: Image) -> Image:
    """Return a frame of the same size that shows the part twice, at half its width."""
    return cv2.resize(np.hstack([frame, frame]), frame.shape[1::-1], interpolation=cv2.INTER_AREA)


def displace_part(frame: Image) -> Image:
    """Return `frame` shifted by a third of its width, so that the part leaves it."""
    shift = frame.shape[1] // 3
    return cv2.copyMakeBorder(frame[:, :-shift], 0, 0, shift, 0, cv2.BORDER_REPLICATE)


FOREIGN_FRAMES: dict[str, Callable[[Image], Image]] = {
    "oblong": partial(scale_part, x_scale=0.7, y_scale=1.05),
    "small": partial(scale_part, x_scale=0.75, y_scale=0.75),
    "two parts": duplicate_part,
    "displaced": displace_part,
}
