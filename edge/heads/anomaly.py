"""Anomaly models: a map of each patch's distance from the good training parts."""

import math

import cv2
import numpy as np

from edge.core.array_types import Floats
from edge.core.detections import Detections
from edge.heads.base import BaseHead, BoxDecoder
from edge.preprocess.letterbox import LetterboxTransform

_MAX_RATIO = 1e3  # keeps the square finite, and the score below 1
_MAX_REGIONS = 100
_PEAK_FRACTION = 0.8  # of the top score; a lower contour would merge every region into one


class AnomalyHead(BaseHead, frozen=True, tag="anomaly"):
    """Its logits are one row of distances, on the grid of its only level.

    With `ratio = (distance - baseline) / (threshold - baseline)`, the score is
    `ratio² / (1 + ratio²)`: 0 for a typical good patch, 0.5 at `threshold`, and 0.8 at twice as far
    from `baseline`. The build fits both constants, so no model needs a particular scale.
    """

    task = "anomaly"

    baseline: float = 0.0
    threshold: float = 1.0

    def compute_scores(self, logits: Floats) -> Floats:
        squares = np.square(self._compute_ratios(logits))
        return squares / (1 + squares)

    def compute_top_scores(self, logits: Floats) -> Floats:
        return self.compute_scores(logits.max(axis=-1))  # the score is monotonic

    def compute_anomaly_map(self, logits: Floats, review_from: Floats) -> Floats:
        (level,) = self.levels
        ratios = self._compute_ratios(logits) / self.compute_ratio(float(review_from[0]))
        return ratios.reshape(level.rows, level.columns)

    @staticmethod
    def compute_ratio(score: float) -> float:
        """Return the ratio that gives `score`."""
        return math.sqrt(score / max(1 - score, _MAX_RATIO**-2))

    def list_detections(
        self,
        scores: Floats,
        decode_boxes: BoxDecoder,
        transform: LetterboxTransform,
        score_thresholds: Floats,
        deciding_class_id: int | None = None,
    ) -> Detections:
        """Return the bounding box of each connected region of anomalous patches."""
        (level,) = self.levels
        scores = scores.reshape(level.rows, level.columns)
        contour = max(float(score_thresholds[0]), min(0.5, _PEAK_FRACTION * float(scores.max())))
        count, labels, statistics, _ = cv2.connectedComponentsWithStats(
            (scores >= contour).view(np.uint8)
        )
        peaks = np.zeros(count, np.float32)
        np.maximum.at(peaks, labels.astype(np.intp), scores)
        order = 1 + np.argsort(-peaks[1:], kind="stable")[:_MAX_REGIONS]  # 0 is the background
        corners, sizes = statistics[order, :2], statistics[order, 2:4]
        boxes = (np.hstack([corners, corners + sizes]) * level.stride).astype(np.float32)
        return Detections(transform.to_frame(boxes), peaks[order], np.zeros(len(order), np.int64))

    def _compute_ratios(self, distances: Floats) -> Floats:
        return ((distances - self.baseline) / (self.threshold - self.baseline)).clip(0, _MAX_RATIO)
