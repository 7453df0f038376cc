"""Encodes an anomaly map for storage, and colors it for display."""

import cv2
import numpy as np

from edge.core.array_types import Floats, Image
from edge.io.images import encode_png

LEGEND_SCORES = (0.5, 0.75, 1, 1.25)  # evenly spaced; the limit is 1

_LEGEND_BGRA = ((255, 120, 0, 0), (220, 210, 0, 110), (0, 230, 255, 135), (40, 0, 230, 160))
_LEVELS_PER_SCORE = 32  # part of the records' format


def encode_anomaly_map(anomaly_map: Floats | None) -> bytes | None:
    """Return an 8-bit PNG that saturates at a score of 8, or None without a finite map."""
    if anomaly_map is None or not np.isfinite(anomaly_map).all():
        return None
    levels = anomaly_map.clip(0, 255 / _LEVELS_PER_SCORE) * _LEVELS_PER_SCORE
    return encode_png(levels.round().astype(np.uint8))


def decode_anomaly_map(content: bytes) -> Floats:
    """Return the scores that `encode_anomaly_map` stored in `content`."""
    levels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE)
    return np.asarray(levels, np.float32) / np.float32(_LEVELS_PER_SCORE)


def render_heat_map(anomaly_map: Floats, size_wh: tuple[int, int]) -> Image:
    """Return a BGRA overlay. Its scale is fixed, so that a normal frame stays transparent."""
    scores = cv2.resize(np.nan_to_num(anomaly_map, posinf=LEGEND_SCORES[-1]), size_wh)
    indices = cv2.convertScaleAbs(scores.clip(0), alpha=255 / LEGEND_SCORES[-1])
    ramp = np.linspace(0, LEGEND_SCORES[-1], 256)
    palette = [np.interp(ramp, LEGEND_SCORES, channel) for channel in np.transpose(_LEGEND_BGRA)]
    return np.column_stack(palette).astype(np.uint8)[np.asarray(indices, np.uint8)]
