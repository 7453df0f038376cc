"""A background model of the empty belt, to find objects that the `contrast` threshold misses."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edge.core.array_types import Image

STRIDE_PX = 4  # outlines are traced on every fourth row and column
PELLET_MARGIN_PX = 12  # covers a pellet's blur and a short shadow

Outline = NDArray[np.int32]  # points x 2, in the block's pixels

_NOISE_SIGMAS = 6
_MIN_THRESHOLD_RATIO = 1 / 6  # of `contrast`
_MAX_STEP_LEVELS = 0.1  # per block: lamp drift is slower, and an object passes sooner
_SMOOTHING_CELLS = 33  # vignetting is wider than this, and an object's edge is narrower
_NOISE_LAG_CELLS = 16  # beyond the grain of a belt's texture
_MARGIN_KERNEL = np.ones((2 * PELLET_MARGIN_PX // STRIDE_PX + 1,) * 2, np.uint8)


class BeltModel:
    """Each column's level in each channel, and the noise. A cell is a `STRIDE_PX` square's mean."""

    def __init__(self, contrast: int) -> None:
        self._min_threshold, self._max_threshold = contrast * _MIN_THRESHOLD_RATIO, float(contrast)
        self._threshold = self._max_threshold
        self._levels: NDArray[np.float32] = np.empty(0, np.float32)

    def find_objects(self, image: Image, pellets: list[Outline]) -> list[cv2.typing.Rect]:
        """Return the bounding rectangles of the objects on the belt, other than `pellets`.

        The model then adapts to `image`, so call this once for each block.
        """
        cells = _average_cells(image)
        covered: Image = np.zeros(cells.shape[:2], np.uint8)
        cv2.drawContours(covered, [outline // STRIDE_PX for outline in pellets], -1, (255,), -1)
        covered = cv2.dilate(covered, _MARGIN_KERNEL)
        is_belt = covered == 0
        if not is_belt.any():
            return []
        if self._levels.shape != cells.shape[1:]:
            self._levels = self._estimate_levels(cells, is_belt)
        self._update_threshold(cells, is_belt)
        low, high = (
            np.repeat(bound.clip(0, 255).astype(np.uint8)[None], len(cells), axis=0)
            for bound in (self._levels - self._threshold, self._levels + self._threshold + 1)
        )
        unexplained = cv2.bitwise_not(cv2.bitwise_or(cv2.inRange(cells, low, high), covered))
        self._update_levels(cells[::8], is_belt[::8])
        if not cv2.countNonZero(unexplained):
            return []
        contours, _ = cv2.findContours(unexplained, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        return [cv2.boundingRect(contour * STRIDE_PX) for contour in contours]

    def _estimate_levels(self, cells: Image, is_belt: Image) -> NDArray[np.float32]:
        """Sharp steps are clipped, or an object that spans the first block would count as belt."""
        ordered = np.sort(np.where(is_belt[..., None], cells, 255), axis=0, kind="stable")
        counts = is_belt.sum(axis=0)
        (visible,) = counts.nonzero()  # a column that pellets cover takes the nearest of these
        ranks = np.interp(np.arange(len(counts)), visible, np.arange(len(visible)))
        columns = visible[ranks.round().astype(int)]
        medians: NDArray[np.float32] = ordered[counts[columns] // 2, columns].astype(np.float32)
        smooth = cv2.blur(medians, (1, _SMOOTHING_CELLS))
        return smooth + (medians - smooth).clip(-self._min_threshold, self._min_threshold)

    def _update_levels(self, cells: Image, is_belt: Image) -> None:
        weights = is_belt[..., None]
        errors = ((cells - self._levels) * weights).sum(axis=0) / weights.sum(axis=0).clip(1)
        self._levels += errors.clip(-_MAX_STEP_LEVELS, _MAX_STEP_LEVELS)

    def _update_threshold(self, cells: Image, is_belt: Image) -> None:
        """Rise slowly, so that a large textured object is not absorbed as noise."""
        lag = min(_NOISE_LAG_CELLS, len(cells) // 2)
        column_step = max(cells.shape[1] // 64, 1)
        samples, is_valid = cells[:, ::column_step].astype(np.int16), is_belt[:, ::column_step]
        steps = np.abs(samples[lag:] - samples[:-lag])[is_valid[lag:] & is_valid[:-lag]]
        if steps.size:
            # For normal noise, the mean absolute difference of two samples is 1.13 sigma.
            sigma = steps.clip(max=3 * np.median(steps) + 2).mean(axis=0).max() / 1.13
            ceiling = min(self._threshold + _MAX_STEP_LEVELS, self._max_threshold)
            self._threshold = min(max(_NOISE_SIGMAS * float(sigma), self._min_threshold), ceiling)


def _average_cells(image: Image) -> Image:
    """Return rows x columns x channels. OpenCV halves twice faster than it quarters once."""
    cells = image[:, : image.shape[1] // STRIDE_PX * STRIDE_PX]
    for _ in range(STRIDE_PX.bit_length() - 1):
        cells = cv2.resize(cells, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return np.atleast_3d(cells)
