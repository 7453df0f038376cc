"""Image classifiers: a softmax over the classes, at a single anchor point."""

import numpy as np

from edge.core.array_types import Floats
from edge.core.detections import Detections
from edge.heads.base import BaseHead, BoxDecoder, apply_softmax
from edge.preprocess.letterbox import LetterboxTransform


class ClassifierHead(BaseHead, frozen=True, tag="classifier"):
    """The box of each of its detections is the whole frame."""

    task = "classifier"
    is_exclusive = True

    def compute_scores(self, logits: Floats) -> Floats:
        return apply_softmax(logits, axis=-2)

    def compute_top_scores(self, logits: Floats) -> Floats:
        return self.compute_scores(logits)[..., 0]

    def list_detections(
        self,
        scores: Floats,
        decode_boxes: BoxDecoder,
        transform: LetterboxTransform,
        score_thresholds: Floats,
        deciding_class_id: int | None = None,
    ) -> Detections:
        scores = scores[:, 0]
        (class_ids,) = (scores >= score_thresholds).nonzero()
        if len(class_ids) > 1:
            class_ids = class_ids[np.argsort(-scores[class_ids], kind="stable")]
        boxes = np.array([(0, 0, *transform.frame_wh)] * len(class_ids), np.float32)
        return Detections(boxes.reshape(-1, 4), scores[class_ids], class_ids)
