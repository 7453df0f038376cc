import numpy as np
import pytest

from edge import Verdict
from edge.core.class_rule import ClassRule
from edge.heads import YoloHead
from edge.heads.base import Level
from edge.preprocess.letterbox import PreprocessSpec
from edge.rules.thresholds import VerdictPolicy


def test_ignored_class_does_not_hide_defect_on_same_box():
    policy = VerdictPolicy([ClassRule("glare", "ignore"), ClassRule("crack")], exclusive=False)
    scores = np.array([[0.9], [0.6]], np.float32)
    decision = policy.decide_verdict(scores[:, 0])
    spec, boxes = PreprocessSpec(8, 8, 1, "stretch"), np.array([[0, 0, 8, 8]], np.float32)
    transform = spec.write_input(np.zeros((8, 8), np.uint8), spec.allocate_input(1)[0])
    head = YoloHead((Level(1, 1, 8),))
    listed = head.list_detections(
        scores, boxes.__getitem__, transform, policy.review_from, 1
    ).class_ids
    assert (decision.verdict, decision.deciding_class_id, list(listed)) == (
        Verdict.REVIEW,
        1,
        [0, 1],
    )
    assert policy.decide_verdict(np.array([0.9, 0.1])).verdict is Verdict.PASS


@pytest.mark.parametrize("exclusive", [False, True])
def test_verdict_is_review_if_good_class_is_not_found(exclusive):
    policy = VerdictPolicy([ClassRule("ok", "good"), ClassRule("a"), ClassRule("b")], exclusive)
    assert policy.decide_verdict(np.array([0.3, 0.35, 0.35])).verdict is Verdict.REVIEW
    assert policy.decide_verdict(np.array([0.8, 0.1, 0.1])).verdict is Verdict.PASS
