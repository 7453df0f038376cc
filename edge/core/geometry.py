"""Box geometry."""

import numpy as np

from edge.core.array_types import Floats


def compute_iou(boxes_xyxy: Floats, box_xyxy: Floats) -> Floats:
    """Return the intersection over union of each of `boxes_xyxy` with `box_xyxy`."""
    starts = np.maximum(boxes_xyxy[:, :2], box_xyxy[:2])
    ends = np.minimum(boxes_xyxy[:, 2:], box_xyxy[2:])
    intersection = (ends - starts).clip(0).prod(axis=1)
    areas = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).prod(axis=1)
    union: Floats = areas + (box_xyxy[2:] - box_xyxy[:2]).prod() - intersection
    return np.asarray(intersection / np.maximum(union, 1e-9), np.float32)
