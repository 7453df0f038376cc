"""AP50 under any weighting of the images, as a bootstrap needs. pycocotools matches the boxes."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from calib.evaluation.predictions import Prediction
from edge.core.array_types import Floats, Indices

_RECALLS = np.linspace(0, 1, 101)
_IMAGE_BATCH_SIZE = 100  # pycocotools takes about a kilobyte for each box


@dataclass(frozen=True)
class Matches:
    """One class's detections in descending score order, and whether each matched a label."""

    image_ids: Indices
    hits: NDArray[np.bool_]
    label_counts: Indices  # for each image

    def average_precision(self, weights: Indices) -> float:
        """Return AP50 in points, counting each image `weights` times; NaN if no label remains."""
        if not (total := weights @ self.label_counts):
            return np.nan
        detection_weights = weights[self.image_ids]
        hit_counts = detection_weights[self.hits].cumsum()
        precision = hit_counts / np.maximum(detection_weights.cumsum()[self.hits], 1)
        envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
        return float(100 * envelope[np.searchsorted(hit_counts / total, _RECALLS)].mean())


def match_detections(predictions: Sequence[Prediction], class_count: int) -> list[Matches]:
    """Match detections to labels at IoU 0.5, and return the matches of each class."""
    rows: list[list[NDArray[np.float64]]] = [[np.empty((3, 0))] for _ in range(class_count)]
    for start in range(0, len(predictions), _IMAGE_BATCH_SIZE):
        for result in _run_coco_evaluation(
            predictions[start : start + _IMAGE_BATCH_SIZE], class_count
        ):
            scores, hits = result["dtScores"], result["dtMatches"][0] > 0
            image_ids = np.full(len(scores), start + result["image_id"])
            rows[result["category_id"]].append(np.array([scores, image_ids, hits]))
    label_counts = np.array(
        [np.bincount(p.sample.class_ids, minlength=class_count) for p in predictions]
    )
    matches = []
    for class_id, table in enumerate(map(np.hstack, rows)):
        _, images, flags = table[:, np.argsort(-table[0], kind="stable")]
        matches.append(Matches(images.astype(np.int64), flags > 0, label_counts[:, class_id]))
    return matches


def _run_coco_evaluation(
    predictions: Sequence[Prediction], class_count: int
) -> list[dict[str, Any]]:
    labels, detections = [], []
    for image_id, prediction in enumerate(predictions):
        boxes = prediction.get_labeled_boxes()
        labels += _to_coco_annotations(
            image_id, boxes, np.ones(len(boxes), "f4"), prediction.sample.class_ids
        )
        output = prediction.detections
        detections += _to_coco_annotations(
            image_id, output.boxes_xyxy, output.scores, output.class_ids
        )
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        cocos = (COCO(), COCO())
        for coco, annotations in zip(cocos, (labels, detections), strict=True):
            coco.dataset = {
                "images": [{"id": index} for index in range(len(predictions))],
                "categories": [{"id": index} for index in range(class_count)],
                "annotations": [{"id": index, **row} for index, row in enumerate(annotations, 1)],
            }
            coco.createIndex()
        evaluation = COCOeval(*cocos, "bbox")
        evaluation.params.iouThrs, evaluation.params.areaRng = [0.5], [[0, np.inf]]
        evaluation.evaluate()
    return [result for result in evaluation.evalImgs if result]


def _to_coco_annotations(
    image_id: int, boxes_xyxy: Floats, scores: Floats, class_ids: Indices
) -> list[dict[str, object]]:
    return [
        {
            "image_id": image_id,
            "category_id": class_id,
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "iscrowd": 0,
            "score": confidence,
        }
        for (left, top, right, bottom), confidence, class_id in zip(
            boxes_xyxy.tolist(), scores.tolist(), class_ids.tolist(), strict=True
        )
    ]
