import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.evaluation.acceptance import (
    AcceptanceLimits,
    InspectedPart,
    cross_validate,
    summarize_acceptance,
)
from calib.evaluation.accuracy import Evaluation
from calib.evaluation.accuracy_gate import compare_accuracy
from calib.evaluation.binomial import ErrorRate
from calib.evaluation.predictions import Prediction
from calib.evaluation.thresholds import fit_fold_policy, fit_thresholds
from calib.report.text import format_acceptance, format_bounds, format_comparison
from edge.core.class_rule import ClassRule
from edge.core.detections import NO_DETECTIONS
from edge.rules.thresholds import VerdictPolicy
from tests.calib.test_calibration import POLICY, make_predictions, make_samples

TWO_CLASSES = VerdictPolicy([ClassRule("crack"), ClassRule("spot")], exclusive=False)


def inspect_part(policy, prediction):
    return InspectedPart(prediction, policy, prediction.decide_verdict(policy))


def predict_scores(counts, scores):
    pairs = zip(make_samples(*counts), scores, strict=True)
    return [Prediction(sample, (9, 9), np.array(row), NO_DETECTIONS) for sample, row in pairs]


def summarize(counts, scores, limits=None, calibration=()):
    parts = [inspect_part(TWO_CLASSES, p) for p in predict_scores(counts, scores)]
    return summarize_acceptance(parts, limits or AcceptanceLimits(), "int8-fp32", calibration, [])


@given(st.integers(1, 300), st.floats(0, 1))
def test_error_rate_bounds_leave_5_percent_in_each_binomial_tail(total, fraction):
    def sum_probabilities(counts, rate):
        return sum(math.comb(total, k) * rate**k * (1 - rate) ** (total - k) for k in counts)

    count = round(fraction * total)
    result = ErrorRate.from_counts(count, total)
    lower_tail = sum_probabilities(range(count + 1), result.upper_bound)
    upper_tail = sum_probabilities(range(count, total + 1), result.lower_bound)
    assert lower_tail == pytest.approx(0.05) if count < total else result.upper_bound == 1
    assert upper_tail == pytest.approx(0.05) if count else result.lower_bound == 0


@pytest.mark.parametrize(
    ("count", "total", "expected"),
    [(2, 10, "3.6% to 50.7%"), (0, 100_000, "0.0% to 0.1%"), (0, 0, "0.0% to 100.0%")],
)
def test_format_bounds_rounds_outward(count, total, expected):
    assert format_bounds(ErrorRate.from_counts(count, total)) == expected


def test_cross_validate_counts_escape_that_fitted_threshold_hides():
    predictions = make_predictions(make_samples(20, 10), [0.01] * 20 + [0.2] + [0.9] * 9)
    bundle_policy, _ = fit_thresholds(POLICY, predictions)
    assert Evaluation(predictions, bundle_policy).summarize().escapes == 0
    parts = cross_validate(
        predictions, lambda training: partial(inspect_part, fit_fold_policy(POLICY, training))
    )
    assert len(parts) == 30
    assert [part.prediction for part in parts if part.is_error] == [predictions[20]]


@pytest.mark.parametrize(
    ("escape_count", "reject_count", "limits", "expected"),
    [
        (2, 2, AcceptanceLimits(), []),
        (3, 0, AcceptanceLimits(), ["3 of 10 defective parts escape (30.0%)", "--min-recall"]),
        (0, 3, AcceptanceLimits(), ["3 of 10 good parts", "--max-false-reject"]),
        (5, 10, AcceptanceLimits(0, 1), []),
        (3, 3, AcceptanceLimits(0.4, 0.3), []),
        (1, 0, AcceptanceLimits(min_recall=0.9), ["1 of 5 parts with crack"]),
        (0, 1, AcceptanceLimits(max_false_reject=0), ["1 of 10 good parts"]),
    ],
)
def test_limits_fail_only_above_default_or_override(escape_count, reject_count, limits, expected):
    good = [[0.6 * (index < reject_count), 0] for index in range(10)]
    cracks = [[0.9 * (index >= escape_count), 0] for index in range(5)]
    failures = summarize((10, 5, 5), good + cracks + [[0, 0.9]] * 5, limits).failures
    assert len(failures) == bool(expected) and all(text in failures[0] for text in expected)


def test_console_names_unseen_classes_and_unmeasured_false_rejects():
    acceptance = summarize((0, 2), [[0.9, 0], [0, 0.9]], calibration=make_samples(0, 1))
    assert acceptance.classes["crack"].stopped_by_class == {"crack": 1, "spot": 1}
    assert acceptance.false_rejects.rate is None and not acceptance.failures
    text = format_acceptance(acceptance)
    assert "Calibration never saw spot;" in text and "No validation image shows spot;" in text
    assert "not measured" in text and "stops every part" in text
    assert acceptance.criteria == ["at most 20% of all defective parts escape"]
    (failure,) = summarize((0, 1), [[0.9, 0]], AcceptanceLimits(min_recall=0.5)).failures
    assert "no validation image shows spot" in failure


def test_classifier_comparison_never_calls_accuracy_recall():
    policy = VerdictPolicy([ClassRule("ok", "good"), ClassRule("bad")], exclusive=True)
    evaluation = Evaluation(predict_scores((0, 39, 1), [[1.0, 0.0]] * 40), policy)
    lines = format_comparison(compare_accuracy(evaluation, evaluation)).splitlines()
    assert [line for line in lines if "97.5" in line] == ["Top-1 accuracy: float 97.5, INT8 97.5"]
