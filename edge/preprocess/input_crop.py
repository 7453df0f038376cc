"""Crops a frame to the network's region of interest, and checks that the rest is background."""

import math
from functools import lru_cache

import cv2
from msgspec import Struct

from edge.core.array_types import Image

CELLS_WH = (40, 32)
_SAMPLES_PER_CELL = 4  # per axis
_ASPECT_RATIO_TOLERANCE = 0.01

NormalizedBox = tuple[float, float, float, float]  # left, top, right, bottom, from 0 to 1
WHOLE_FRAME: NormalizedBox = (0, 0, 1, 1)


class InputCrop(Struct, frozen=True):
    """The region of interest of a bundle that was built with the ROI crop."""

    frame_wh: tuple[int, int]  # at the network's scale; any size of this aspect ratio matches
    edges: NormalizedBox
    corner: tuple[int, int]  # the crop's left and top in the network's input
    background: tuple[float, float] = (0, 255)  # the gray-level range of cells outside the crop

    def matches_aspect_ratio(self, frame_wh: tuple[int, int]) -> bool:
        """Return whether the crop applies to a frame of size `frame_wh`."""
        ratio = frame_wh[0] * self.frame_wh[1] / (frame_wh[1] * self.frame_wh[0])
        return abs(ratio - 1) <= _ASPECT_RATIO_TOLERANCE

    def compute_roi(self, frame_wh: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the crop's left, top, width and height, in pixels of a frame of `frame_wh`."""
        left, top, right, bottom = (
            round(edge * side) for edge, side in zip(self.edges, frame_wh * 2, strict=True)
        )
        return left, top, max(right - left, 1), max(bottom - top, 1)

    def find_crop_violation(self, frame: Image) -> str | None:
        """Describe why the crop may exclude some of the part in `frame`, or return None."""
        height, width = frame.shape[:2]
        if not self.matches_aspect_ratio((width, height)):
            return "frame of {}x{}, expected the shape of {}x{}".format(
                width, height, *self.frame_wh
            )
        low, high = self.background
        for pixels, cells_wh in _list_margins(self.edges, (width, height)):
            darkest, brightest, _, _ = cv2.minMaxLoc(compute_cell_levels(frame[pixels], cells_wh))
            if darkest < low or high < brightest:
                return "something lies outside the inspected region"
        return None


@lru_cache
def _list_margins(
    edges: NormalizedBox, frame_wh: tuple[int, int]
) -> list[tuple[tuple[slice, slice], tuple[int, int]]]:
    """Return each margin's pixel slices and its size in cells, with the cells that an edge cuts."""
    (width, height), (columns, rows) = frame_wh, CELLS_WH
    x1, y1, x2, y2 = (round(edge * n, 6) for edge, n in zip(edges, CELLS_WH * 2, strict=True))
    margins = [
        (0, 0, columns, math.ceil(y1)),
        (0, int(y2), columns, rows),
        (0, 0, math.ceil(x1), rows),
        (int(x2), 0, columns, rows),
    ]
    return [
        (
            (
                _to_pixel_slice(top, bottom, height / rows),
                _to_pixel_slice(left, right, width / columns),
            ),
            (right - left, bottom - top),
        )
        for left, top, right, bottom in margins
        if left < right and top < bottom
    ]


def _to_pixel_slice(first_cell: int, last_cell: int, cell_px: float) -> slice:
    return slice(int(first_cell * cell_px), math.ceil(last_cell * cell_px))


def compute_cell_levels(frame: Image, cells_wh: tuple[int, int] = CELLS_WH) -> Image:
    """Return the mean gray level of each cell in a grid of `cells_wh` columns and rows."""
    size = (cells_wh[0] * _SAMPLES_PER_CELL, cells_wh[1] * _SAMPLES_PER_CELL)
    samples = cv2.resize(frame, size, interpolation=cv2.INTER_NEAREST)
    cells = cv2.resize(samples, cells_wh, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(cells, cv2.COLOR_BGR2GRAY) if cells.ndim == 3 else cells
