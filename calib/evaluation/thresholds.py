"""Fits each class's review threshold to the float model, before any INT8 result is seen."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from calib.calibration.selection import is_defective
from calib.datasets.dataset import get_shuffle_key
from calib.evaluation.accuracy import ErrorCounts, count_errors, get_not_passed_mask
from calib.evaluation.predictions import Prediction
from edge.rules.thresholds import VerdictPolicy

FOLD_COUNT = 5
MIN_REVIEW_THRESHOLD = 0.05  # below it a detector's scores are noise
TARGET_RECALL = 0.99
HEADROOM = 0.8  # unseen parts score a little lower than the weakest seen
MAX_FALSE_REJECT_RATE = 0.03  # of good parts, over all classes

type FitPolicy = Callable[[VerdictPolicy, Sequence[Prediction]], VerdictPolicy]


def fit_thresholds(
    default: VerdictPolicy, float_predictions: Sequence[Prediction], fit: FitPolicy | None = None
) -> tuple[VerdictPolicy, ErrorCounts]:
    """Return the policy with the folds' median thresholds, and the cross-validated errors."""
    fitted, errors = [], []
    for training, unseen in split_folds(float_predictions):
        policy = (fit or fit_fold_policy)(default, training)
        fitted.append([rule.review_from for rule in policy.classes])
        errors.append(count_errors(unseen, get_not_passed_mask(unseen, policy), policy))
    total = ErrorCounts(sum(e.escapes for e in errors), sum(e.false_rejects for e in errors))
    return replace_review_thresholds(default, np.median(fitted, axis=0).tolist()), total


def split_folds(
    predictions: Sequence[Prediction],
) -> Iterator[tuple[list[Prediction], list[Prediction]]]:
    """Yield each fold's training and held-out predictions. The folds depend on file names alone."""
    ordered = sorted(predictions, key=lambda prediction: get_shuffle_key(prediction.sample))
    for fold in range(FOLD_COUNT):
        training = [p for index, p in enumerate(ordered) if index % FOLD_COUNT != fold]
        yield training, ordered[fold::FOLD_COUNT]


def replace_review_thresholds(policy: VerdictPolicy, thresholds: Sequence[float]) -> VerdictPolicy:
    """Return `policy` with each class's `review_from` set from `thresholds`, to 3 decimals."""
    pairs = zip(policy.classes, thresholds, strict=True)
    return VerdictPolicy(
        [replace(rule, review_from=round(t, 3)) for rule, t in pairs], policy.exclusive
    )


def fit_fold_policy(default: VerdictPolicy, predictions: Sequence[Prediction]) -> VerdictPolicy:
    """Lower each `review_from` to the target recall, within the false-reject limit."""
    thresholds = [rule.review_from for rule in default.classes]
    good = [p.top_scores for p in predictions if not is_defective(p.sample, default.defect_ids)]
    for index in default.defect_ids:
        if class_scores := [
            p.top_scores[index] for p in predictions if index in p.sample.class_ids
        ]:
            for_recall = HEADROOM * np.quantile(class_scores, 1 - TARGET_RECALL, method="lower")
            allowed = MAX_FALSE_REJECT_RATE / len(default.defect_ids)
            noise = np.quantile([scores[index] for scores in good] or [0], 1 - allowed)
            thresholds[index] = min(
                thresholds[index], float(max(for_recall, noise, MIN_REVIEW_THRESHOLD))
            )
    return replace_review_thresholds(default, thresholds)
