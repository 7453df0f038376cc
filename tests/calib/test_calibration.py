from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from calib.calibration.image_statistics import SampleStatistics, compute_sample_statistics
from calib.calibration.ranges import Histogram, compute_typical_peaks, select_scale
from calib.calibration.selection import select_images
from calib.datasets import Sample
from calib.evaluation.accuracy import ErrorCounts, Evaluation
from calib.evaluation.accuracy_gate import compare_accuracy
from calib.evaluation.golden import get_stable_verdict
from calib.evaluation.predictions import Prediction
from calib.evaluation.thresholds import fit_thresholds
from edge.core.class_rule import ClassRule
from edge.core.detections import Detections
from edge.core.image_statistics import ImageStatistics
from edge.preprocess.letterbox import PreprocessSpec
from edge.rules.thresholds import VerdictPolicy

BOX = np.array([[0.1, 0.1, 0.5, 0.5]], np.float32)
POLICY = VerdictPolicy([ClassRule("crack")], exclusive=False)


def make_samples(*counts):
    """Return `counts[0]` good samples, then `counts[n + 1]` samples of each class n."""
    class_ids = np.repeat(np.arange(len(counts)) - 1, counts).tolist()
    return [
        Sample(
            Path(f"{i}.png"), np.array([class_id][: class_id >= 0], int), BOX[: int(class_id >= 0)]
        )
        for i, class_id in enumerate(class_ids)
    ]


def make_predictions(samples, scores):
    return [
        Prediction(
            sample, (100, 100), np.array([s]), Detections(BOX * 100, np.array([s]), np.array([0]))
        )
        for sample, s in zip(samples, scores, strict=True)
    ]


def make_statistics(samples, brightness=lambda index: 100, salience=lambda index: 50):
    statistics = ImageStatistics(*[0] * len(ImageStatistics._fields))
    return [
        SampleStatistics(
            sample, statistics._replace(brightness=brightness(index)), salience(index), (8, 8), 0
        )
        for index, sample in enumerate(samples)
    ]


def test_selection_favors_defects_and_includes_rare_class():
    pool = make_statistics(make_samples(9000, 900, 3))
    calibration, tuning = select_images(pool, [0, 1], limit=100)
    class_ids = [tuple(sample.class_ids) for sample in calibration]
    assert (
        len(set(calibration)) == 100
        and class_ids.count((1,)) == 3
        and 0 < class_ids.count(()) <= 50
    )
    assert len(tuning) == 160 and not set(tuning) & set(calibration)
    assert (calibration, tuning) == select_images(pool[::-1], [0, 1], limit=100)


def test_selection_prioritizes_faint_defects_and_rare_exposures():
    pool = make_statistics(
        make_samples(0, 2000), lambda i: 250 if i >= 1997 else 90, lambda i: 1 + (i > 2) * 50
    )
    calibration, tuning = select_images(pool, [0], limit=20)
    assert {image.sample for image in (*pool[:3], *pool[-3:])} <= {*calibration, *tuning}


def test_salience_decreases_with_size_and_contrast(tmp_path):
    samples = []
    for side, depth in ((20, 90), (6, 90), (20, 10)):
        image = np.full((100, 100), 150, np.uint8)
        image[10 : 10 + side, 10 : 10 + side] -= depth
        cv2.imwrite(str(path := tmp_path / f"{side}-{depth}.png"), image)
        samples.append(
            Sample(path, np.array([0]), np.array([[10, 10, 10 + side, 10 + side]]) / 100)
        )
    plain, small, faint = compute_sample_statistics(
        samples, PreprocessSpec(100, 100, 3, "centre"), ""
    )
    assert plain.salience > max(small.salience, faint.salience)


def test_typical_peak_covers_rare_class():
    peaks = np.array([[1.0]] * 990 + [[9.0]] * 3 + [[2.0]] * 6 + [[500.0]], np.float32)
    assert compute_typical_peaks(peaks, make_samples(990, 3, 7)) == [9]


def test_scale_widens_only_for_weighted_values():
    histogram, rng = Histogram(), np.random.default_rng(0)
    values = np.stack([rng.uniform(0, 1, 999), rng.uniform(0, 1.8, 999)])
    histogram.add(values, weights=np.array([1.0, 0.0]))
    assert select_scale(1.0, [histogram]) * 127 == pytest.approx(1, abs=0.07)
    histogram.add(values, weights=np.array([1.0, 1.0]))
    assert select_scale(1.0, [histogram]) * 127 == pytest.approx(1.8, abs=0.1)


@pytest.mark.parametrize(
    ("good", "weakest", "expected"),
    [(0.0, 0.9, 0.5), (0.0, 0.3, 0.24), (0.0, 0.001, 0.05), (0.35, 0.3, 0.35), (0.7, 0.3, 0.5)],
)
def test_fit_thresholds_lowers_for_recall_and_never_raises(good, weakest, expected):
    predictions = make_predictions(make_samples(20, 20), [good] * 20 + [weakest, 0.95] * 10)
    (rule,) = fit_thresholds(POLICY, predictions)[0].classes
    assert rule.review_from == pytest.approx(expected, abs=0.002) and rule.reject_from == 0.8


def test_cross_validation_counts_escape_hidden_by_fitted_threshold():
    policy, unseen = fit_thresholds(
        POLICY, make_predictions(make_samples(0, 20), [0.2] + [0.95] * 19)
    )
    assert policy.classes[0].review_from < 0.2 and unseen.escapes == 1


@pytest.mark.parametrize(
    ("scores", "expected"), [([0.9, 0.86], "reject"), ([0.9, 0.81], None), ([0.45, 0.55], None)]
)
def test_stable_verdict_is_none_near_threshold(scores, expected):
    assert get_stable_verdict(POLICY, np.array(scores)[:, None]) == expected


def run_accuracy_gate(before, after, good=0, limits=None, misplaced=0):
    samples = make_samples(good, len(before) - good)
    deployed = make_predictions(samples, after)
    for prediction in deployed[len(deployed) - misplaced :]:
        prediction.detections.boxes_xyxy[:] += 45
    return compare_accuracy(
        Evaluation(make_predictions(samples, before), POLICY), Evaluation(deployed, POLICY), limits
    )


@pytest.mark.parametrize(("float_score", "fails"), [(0.55, False), (0.65, True)])
def test_accuracy_gate_fails_clear_escape_at_equal_ap(float_score, fails):
    comparison = run_accuracy_gate([float_score] + [0.9] * 19, [0.45] + [0.9] * 19)
    assert comparison.int8.quality == comparison.reference.quality
    assert (comparison.int8.escapes, bool(comparison.failures)) == (1, fails)


@pytest.mark.parametrize(
    ("sample_count", "misplaced", "outcome"),
    [
        (700, 0, "within budget"),
        (700, 50, "worse"),
        (20, 1, "too few examples"),
        (20, 0, "too few examples"),
    ],
)
def test_regression_outcome_depends_on_loss_and_sample_count(sample_count, misplaced, outcome):
    comparison = run_accuracy_gate([0.9] * sample_count, [0.9] * sample_count, misplaced=misplaced)
    assert {loss.outcome for loss in comparison.losses} == {outcome}
    assert comparison.proven == (outcome == "within budget")
    assert any("crack" in failure for failure in comparison.failures) == (outcome == "worse")
    assert all(
        (loss.more_examples > 0) == (outcome == "too few examples") for loss in comparison.losses
    )


def test_accuracy_gate_limits_score_shift_when_unproven():
    (failure,) = run_accuracy_gate([0.95] * 20, [0.85] * 20).failures
    assert "scores differ" in failure and "crack" in failure


def test_accuracy_gate_fails_increased_false_rejects():
    (failure,) = run_accuracy_gate(
        [0.49] * 100 + [0.9] * 5, [0.51] * 10 + [0.49] * 90 + [0.9] * 5, 100
    ).failures
    assert "false-reject rate is worse by 10.0" in failure


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (ErrorCounts(1, 1), ""),
        (ErrorCounts(0, 5), "1 escapes, and the deployed bundle has 0"),
        (ErrorCounts(5, 0), "1 false rejects"),
    ],
)
def test_accuracy_gate_enforces_deployed_error_counts(limits, message):
    scores = [0.6] + [0.1] * 10 + [0.9] * 9
    failures = run_accuracy_gate(scores, scores, 10, limits).failures
    assert len(failures) == bool(message) and message in "".join(failures)


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_matches_pycocotools(seed):
    rng, predictions, labels, results = np.random.default_rng(seed), [], [], []
    for image in range(130):
        corners, class_ids = rng.uniform(0, 60, (4, 2)), rng.integers(0, 3, 4)
        predicted_corners = np.tile(corners, (2, 1)) + rng.normal(0, 5, (8, 2))
        scores, predicted_ids = rng.random(8), np.concatenate([class_ids, rng.integers(0, 3, 4)])
        sample = Sample(Path(), class_ids, np.hstack([corners, corners + 30]) / 100)
        detections = Detections(
            np.hstack([predicted_corners, predicted_corners + 30]), scores, predicted_ids
        )
        predictions.append(Prediction(sample, (100, 100), scores[:3], detections))
        for rows, columns in (
            (labels, (corners, class_ids, scores)),
            (results, (predicted_corners, predicted_ids, scores)),
        ):
            for corner, class_id, score in zip(*columns, strict=False):
                box = {"bbox": [*corner, 30, 30], "area": 900, "iscrowd": 0, "score": score}
                rows.append(
                    {"id": len(rows) + 1, "image_id": image, "category_id": class_id, **box}
                )
    truth = COCO()
    images, categories = ([{"id": i} for i in range(count)] for count in (130, 3))
    truth.dataset = {"info": {}, "images": images, "categories": categories, "annotations": labels}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    three = VerdictPolicy([ClassRule(name) for name in "abc"], exclusive=False)
    assert Evaluation(predictions, three).summarize().quality == pytest.approx(
        100 * evaluation.stats[1], abs=0.01
    )
