"""Selects the golden images against which a device validates its engine."""

from collections.abc import Iterable

import numpy as np

from calib.datasets import Sample
from calib.evaluation.accuracy import Evaluation
from calib.evaluation.predictions import Prediction
from edge.core.array_types import Floats
from edge.core.result import Verdict
from edge.rules.thresholds import VerdictPolicy

IMAGES_PER_GROUP = 2
MIN_STABLE_MARGIN = 0.02
_MARGINS = (0.01, 0.02, 0.04, 0.07, 0.1)


def select_golden_images(reference: Evaluation, deployed: Evaluation) -> list[Sample]:
    """Return the most stable passing samples, and the most stable not-passed ones of each class.

    Correct INT8 libraries sometimes round differently, so an image that is near a threshold, or
    whose scores quantization has already shifted, would fail a valid engine.
    """
    policy = reference.policy

    def compute_stability(pair: tuple[Prediction, Prediction]) -> float:
        old, new = (prediction.top_scores for prediction in pair)
        return _compute_margin(policy, old) - 2 * float(np.abs(old - new).max())

    groups: dict[int | None, list[Prediction]] = {}
    pairs = zip(reference.predictions, deployed.predictions, strict=True)
    for old, _ in sorted(pairs, key=compute_stability, reverse=True):
        passes = old.decide_verdict(policy).verdict is Verdict.PASS
        top_class_id = int(old.top_scores.argmax())
        if passes or top_class_id in old.sample.class_ids or not groups:
            groups.setdefault(None if passes else top_class_id, []).append(old)
    return [
        prediction.sample for group in groups.values() for prediction in group[:IMAGES_PER_GROUP]
    ]


def get_stable_verdict(policy: VerdictPolicy, runs: Iterable[Floats]) -> Verdict | None:
    """Return the verdict common to all `runs`, or None if rounding could change it."""
    verdicts = {
        policy.decide_verdict(s).verdict
        if _compute_margin(policy, s) >= MIN_STABLE_MARGIN
        else None
        for s in runs
    }
    return verdicts.pop() if len(verdicts) == 1 else None


def _compute_margin(policy: VerdictPolicy, top_scores: Floats) -> float:
    """Return how far all scores can shift without changing the verdict."""
    verdict = policy.decide_verdict(top_scores).verdict
    stable = (
        margin
        for margin in _MARGINS
        if all(
            policy.decide_verdict(top_scores + shift).verdict is verdict
            for shift in (-margin, margin)
        )
    )
    return max(stable, default=0)
