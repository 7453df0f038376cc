"""Accuracy metrics of predictions against their labels, with bootstrap intervals."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from calib.calibration.selection import is_defective
from calib.evaluation.average_precision import match_detections
from calib.evaluation.predictions import Prediction
from edge.core.array_types import Floats, Indices
from edge.core.result import Verdict
from edge.rules.thresholds import VerdictPolicy

RESAMPLE_COUNT = 400
type Interval = tuple[float, float]  # the 5th and 95th percentiles


# By `Accuracy.metric`: the names of the overall and the per-class figure.
METRIC_NAMES = {
    "AP50": ("mAP50", "AP50"),
    "recall": ("accuracy", "recall"),
    "AUROC": ("AUROC", "AUROC"),
}


class ErrorCounts(Struct, frozen=True):
    """The number of defective parts that passed, and of good parts that did not."""

    escapes: int
    false_rejects: int


class ClassAccuracy(Struct, frozen=True):
    """The accuracy of one class. The field names are JSON keys."""

    name: str
    parts: int  # images that show the class
    held: int  # of those, the ones that did not pass
    quality: float | None  # in points: AP50, or a classifier's recall; None with no examples
    quality_interval: Interval | None


class Accuracy(Struct, frozen=True):
    """The accuracy of one model on a set of images. The field names are JSON keys."""

    metric: str
    quality: float  # mAP50, or a classifier's accuracy
    classes: list[ClassAccuracy]
    defective_parts: int
    escapes: int
    good_parts: int
    false_rejects: int


class Evaluation:
    """Metrics in percentage points. Index 0 is the point estimate, and the rest are resamples.

    Evaluations of equal length use the same bootstrap resamples, so their differences are paired.
    """

    def __init__(self, predictions: Sequence[Prediction], policy: VerdictPolicy) -> None:
        self.predictions, self.policy = predictions, policy
        self.not_passed = get_not_passed_mask(predictions, policy)
        self.defective = np.array([is_defective(p.sample, policy.defect_ids) for p in predictions])
        class_ids = range(len(policy.classes))
        self.class_masks = np.array(
            [[i in p.sample.class_ids for p in predictions] for i in class_ids]
        )
        self.metric = "recall" if policy.exclusive else "AP50"
        if any(prediction.task == "anomaly" for prediction in predictions):
            scores = np.array([prediction.top_scores[0] for prediction in predictions])
            self.metric, self.overall = (
                "AUROC",
                np.array(
                    [compute_auroc(scores, self.defective, w) for w in self._generate_weights()]
                ),
            )
            self.by_class = self.overall[:, None]
        elif policy.exclusive:
            predicted = np.array([p.top_scores.argmax() for p in predictions])
            correct = self.class_masks[predicted, np.arange(len(predictions))]
            self.by_class = np.column_stack(
                [self._compute_rate(correct, mask) for mask in self.class_masks]
            )
            self.overall = self._compute_rate(correct, self.class_masks.sum(axis=0) > 0)
        else:
            matches = match_detections(predictions, len(class_ids))
            self.by_class = np.array(
                [[m.average_precision(w) for m in matches] for w in self._generate_weights()]
            )
            self.overall = np.ma.masked_invalid(self.by_class).mean(axis=1).filled(np.nan)
        self.false_rejects = self._compute_rate(self.not_passed, ~self.defective)

    def summarize(self) -> Accuracy:
        """Return the point estimates and the per-class intervals."""
        classes = [
            ClassAccuracy(
                name=rule.name,
                parts=int(mask.sum()),
                held=int(self.not_passed[mask].sum()),
                quality=float(quality[0]) if mask.any() else None,
                quality_interval=compute_interval(quality) if mask.any() else None,
            )
            for rule, mask, quality in zip(
                self.policy.classes, self.class_masks, self.by_class.T, strict=True
            )
        ]
        errors = count_errors(self.predictions, self.not_passed, self.policy)
        return Accuracy(
            metric=self.metric,
            quality=float(self.overall[0]),
            classes=classes,
            defective_parts=int(self.defective.sum()),
            escapes=errors.escapes,
            good_parts=int((~self.defective).sum()),
            false_rejects=errors.false_rejects,
        )

    def _generate_weights(self) -> Iterator[Indices]:
        """Yield each image's multiplicity: all ones, and then one array for each resample."""
        count, rng = len(self.predictions), np.random.default_rng(0)
        yield np.ones(count, np.int64)
        for _ in range(RESAMPLE_COUNT):
            yield np.bincount(rng.integers(count, size=count), minlength=count)

    def _compute_rate(
        self, condition: NDArray[np.bool_], population: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        counts = np.array(
            [(w @ (condition & population), w @ population) for w in self._generate_weights()]
        )
        with np.errstate(invalid="ignore"):
            return 100 * counts[:, 0] / counts[:, 1]


def get_not_passed_mask(
    predictions: Sequence[Prediction], policy: VerdictPolicy
) -> NDArray[np.bool_]:
    """Return whether `policy` sends each prediction's part to review or rejects it."""
    return np.array(
        [p.decide_verdict(policy).verdict is not Verdict.PASS for p in predictions], bool
    )


def count_errors(
    predictions: Sequence[Prediction], not_passed: NDArray[np.bool_], policy: VerdictPolicy
) -> ErrorCounts:
    """Count the errors of the `not_passed` mask. `policy` says which labels are defects."""
    defective = np.array([is_defective(p.sample, policy.defect_ids) for p in predictions], bool)
    return ErrorCounts(int((defective & ~not_passed).sum()), int((~defective & not_passed).sum()))


def compute_auroc(scores: Floats, defective: NDArray[np.bool_], weights: Indices) -> float:
    """Return the percentage of defective and good pairs in which the defect scores higher.

    A tie counts half, and each part counts `weights` times. It is NaN without both kinds of part.
    """
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(ranks, weights * mask) for mask in (defective, ~defective))
    pair_count = positives.sum() * negatives.sum()
    return 100 * float(positives @ (negatives.cumsum() - negatives / 2)) / (pair_count or np.nan)


def compute_interval(values: NDArray[np.float64]) -> Interval:
    """Return the 5% to 95% interval of the bootstrap resamples in `values[1:]`."""
    low, high = np.nanpercentile(values[1:], [5, 95])
    return float(low), float(high)
