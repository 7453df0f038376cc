"""The accuracy gate: the comparison with float that INT8 must pass before a bundle is written."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from calib.evaluation.accuracy import (
    METRIC_NAMES,
    Accuracy,
    ErrorCounts,
    Evaluation,
    Interval,
    compute_interval,
)
from calib.evaluation.predictions import Prediction
from edge.core.class_rule import ClassRule

# In percentage points.
OVERALL_BUDGET, CLASS_BUDGET, FALSE_REJECT_BUDGET = 0.5, 2.0, 0.5
CLEAR_MARGIN = 0.1  # a defect that float scores this far over a threshold must not pass in INT8
# Separates valid from faulty quantizations; docs/performance.md has the measurement.
MAX_SCORE_SHIFT = 0.04
_MIN_ACTIVE_SCORE = 0.05


class MetricRegression(Struct, frozen=True):
    """The loss in one metric, in percentage points. The field names are JSON keys."""

    measure: str
    points: float
    interval: Interval
    budget: float
    outcome: Literal["within budget", "worse", "too few examples"]
    more_examples: int  # the estimated number still needed for a conclusive outcome


class Comparison(Struct, frozen=True):
    """The accuracy gate's result, which passes if `failures` is empty. The fields are JSON keys."""

    classes: list[ClassRule]
    reference: Accuracy
    int8: Accuracy
    losses: list[MetricRegression]
    score_shift: float
    proven: bool  # every loss is shown to be within its budget
    failures: list[str]

    @property
    def has_regression(self) -> bool:
        """Whether the accuracy gate fails, or a loss over budget is significantly above zero."""
        significant = any(
            loss.points > loss.budget and loss.interval[0] > 0 for loss in self.losses
        )
        return significant or bool(self.failures)


def compare_accuracy(
    reference: Evaluation, deployed: Evaluation, max_errors: ErrorCounts | None = None
) -> Comparison:
    """Test `deployed` for non-inferiority to `reference` and against `max_errors`, if any."""
    losses, after = list(_compute_regressions(reference, deployed)), deployed.summarize()
    shift = compute_score_shift(reference.predictions, deployed.predictions)
    failures = [
        f"{loss.measure} is worse by {loss.points:.1f} points, and the budget is {loss.budget:g}"
        for loss in losses
        if loss.outcome == "worse"
    ]
    proven = all(loss.outcome == "within budget" for loss in losses)
    if not proven and not shift <= MAX_SCORE_SHIFT:
        old, new = (_stack_top_scores(side.predictions) for side in (reference, deployed))
        worst_id = int(np.abs(old - new).sum(axis=0).argmax())
        failures.append(
            f"scores differ from float's by {shift:.3f} on average, and the limit is "
            f"{MAX_SCORE_SHIFT}; most of all for {reference.policy.classes[worst_id].name}"
        )
    failures += _find_clear_escapes(reference, deployed)
    classes = list(reference.policy.classes)
    if max_errors:
        failures += _find_excess_errors(after, max_errors)
    return Comparison(classes, reference.summarize(), after, losses, shift, proven, failures)


def has_enough_samples(reference: Evaluation) -> bool:
    """Return whether `reference` has good parts, and enough samples to prove an unchanged model."""
    return not reference.defective.all() and compare_accuracy(reference, reference).proven


def compute_score_shift(reference: Sequence[Prediction], deployed: Sequence[Prediction]) -> float:
    """Return the mean absolute change in top scores, ignoring those near zero in both runs."""
    before, after = _stack_top_scores(reference), _stack_top_scores(deployed)
    active = ~(np.maximum(before, after) < _MIN_ACTIVE_SCORE)
    return float(np.abs(before - after)[active].mean()) if active.any() else 0.0


def _stack_top_scores(predictions: Sequence[Prediction]) -> NDArray[np.float64]:
    return np.array([prediction.top_scores for prediction in predictions], np.float64)


def _compute_regressions(before: Evaluation, after: Evaluation) -> Iterator[MetricRegression]:
    overall, by_class = METRIC_NAMES[before.metric]
    yield _test_non_inferiority(
        overall, before.overall - after.overall, OVERALL_BUDGET, before.class_masks.sum()
    )
    for index, (rule, mask) in enumerate(
        zip(before.policy.classes, before.class_masks, strict=True)
    ):
        if mask.any() or rule.role == "defect":
            decrease = before.by_class[:, index] - after.by_class[:, index]
            yield _test_non_inferiority(
                f"{rule.name} {by_class}", decrease, CLASS_BUDGET, mask.sum()
            )
    if good_parts := (~before.defective).sum():
        increase = after.false_rejects - before.false_rejects
        yield _test_non_inferiority(
            "the false-reject rate", increase, FALSE_REJECT_BUDGET, good_parts
        )


def _test_non_inferiority(
    measure: str, loss: NDArray[np.float64], budget: float, example_count: int
) -> MetricRegression:
    # The rule of three: a fault in 3/n of all parts is absent from n examples 5% of the time, and
    # a bootstrap cannot detect a fault that is in no example.
    min_count = math.ceil(300 / budget)
    if not example_count:
        return MetricRegression(measure, 0, (-100, 100), budget, "too few examples", min_count)
    points, (low, high) = float(loss[0]), compute_interval(loss)
    if low > budget:
        return MetricRegression(measure, points, (low, high), budget, "worse", 0)
    if high <= budget and example_count >= min_count:
        return MetricRegression(measure, points, (low, high), budget, "within budget", 0)
    # The interval narrows with the square root of the count, and must exclude the budget.
    narrowing = (high - low) / 2 / max(abs(budget - points), budget / 2)
    required_count = max(min_count, math.ceil(example_count * max(narrowing**2, 1.1)))
    return MetricRegression(
        measure,
        points,
        (low, high),
        budget,
        "too few examples",
        int(required_count - example_count),
    )


def _find_clear_escapes(before: Evaluation, after: Evaluation) -> list[str]:
    policy, escapes = before.policy, []
    for index in np.flatnonzero(before.defective & ~after.not_passed).tolist():
        part = before.predictions[index]
        if (
            class_id := policy.decide_verdict(part.top_scores - CLEAR_MARGIN).deciding_class_id
        ) is not None:
            detection = f"{policy.classes[class_id].name} at {part.top_scores[class_id]:.2f}"
            escapes.append(f"{part.sample.path.name} passes, though float finds {detection}")
    return escapes[:3] + ([f"so do {len(escapes) - 3} more"] if escapes[3:] else [])


def _find_excess_errors(result: Accuracy, deployed: ErrorCounts) -> Iterator[str]:
    for name, count, limit in (
        ("escapes", result.escapes, deployed.escapes),
        ("false rejects", result.false_rejects, deployed.false_rejects),
    ):
        if count > limit:
            yield f"it has {count} {name}, and the deployed bundle has {limit}"
