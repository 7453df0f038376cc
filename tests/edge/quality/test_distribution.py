"""The out-of-distribution check of a built bundle, on simulated tablets."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from calib.synthetic.foreign import FOREIGN_FRAMES
from edge import CheckError, Inspector
from edge.core.class_rule import ClassRule
from edge.inference.drift import WINDOW_FRAME_COUNT, DriftMonitor
from edge.inference.golden_validation import validate_golden_images
from edge.preprocess.letterbox import PreprocessSpec
from edge.quality.distribution import DistributionCheck
from edge.rules.thresholds import VerdictPolicy

CHECK = DistributionCheck((8, 8), 1, spread=0.2, false_reject_rate=0.005, baseline_score=0.8)


@pytest.fixture(scope="module")
def good_frames(frames, is_good):
    return [frame for frame, is_acceptable in zip(frames, is_good, strict=True) if is_acceptable]


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("onnxruntime", "int8"), ("onnxruntime", "fp16"), ("openvino", "fp32"), ("openvino", None)],
)
def test_foreign_frames_do_not_pass_and_good_ones_do(bundle, good_frames, backend, precision):
    inspector = Inspector(bundle, backend, precision)
    for result in inspector.inspect_batch(good_frames):
        assert (result.verdict, result.anomaly_map) == ("pass", None)
        assert 0 < result.anomaly_score < 1
    for kind, transform in FOREIGN_FRAMES.items():
        results = inspector.inspect_batch([*map(transform, good_frames)])
        assert all(r.verdict != "pass" and r.anomaly_score > 1 for r in results), kind
    result = inspector.inspect(FOREIGN_FRAMES["oblong"](good_frames[0]))
    assert (result.verdict, result.reason) == ("review", "out_of_distribution")
    assert json.loads(json.dumps(result.to_json()))["anomaly_score"] > 1


@pytest.mark.parametrize(("row", "column"), [(80, 112), (144, 176), (176, 80)])
def test_anomaly_map_peaks_at_a_foreign_object(bundle, good_frame, row, column):
    frame = good_frame.copy()
    frame[row - 12 : row + 12, column - 12 : column + 12] = (255, 40, 0)
    heat = Inspector(bundle).inspect(frame).anomaly_map
    peak = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) * 256 / heat.shape[0]
    assert heat.max() > 1 and np.abs(peak - (row, column)).max() <= 16


def test_anomaly_map_leaves_out_the_letterbox_padding():
    spec = PreprocessSpec(256, 256, 1, "centre")
    transform = spec.write_input(np.zeros((100, 400), np.uint8), spec.allocate_input(1)[0])
    cells = np.zeros((8, 8), np.float32)
    cells[0], cells[4, 7] = 9, 2  # in the padding, and at the frame's bottom right
    heat = CHECK.compute_map(np.r_[0, 0, cells.ravel()].astype("f4"), spec, transform)
    assert heat.shape == (8, 32) and 1 < heat[-1, -1] <= heat.max() <= 2
    assert not heat[:, :24].any()


def test_regions_of_one_part_share_its_false_reject_rate():
    # These scores are normal, and 0.5% of them exceed the threshold.
    distances = 1 + CHECK.spread * (np.random.default_rng(0).normal(size=(4000, 100)) - 2.576)
    worst = distances.max(axis=1)
    assert np.mean([CHECK.compute_score(d) > 1 for d in worst]) > 0.3
    assert 0.002 < np.mean([CHECK.compute_score(d, region_count=100) > 1 for d in worst]) < 0.01


@pytest.mark.parametrize(
    ("score", "anomaly_score", "expected"),
    [
        (0.1, 1.0, ("pass", "good")),
        (0.1, 1.01, ("review", "out_of_distribution")),
        (0.9, 5.0, ("reject", "defect")),
        (0.1, np.nan, ("reject", "not_finite")),
    ],
)
def test_anomaly_score_only_ever_stops_a_part(score, anomaly_score, expected):
    policy = VerdictPolicy([ClassRule("crack")], exclusive=False)
    assert policy.decide_verdict(np.array([score]), None, anomaly_score)[:2] == expected


def test_golden_validation_fails_for_a_check_that_reads_zero(bundle):
    inspector = Inspector(bundle, "openvino", "fp32")
    runner = inspector._runners[1]
    runner.network.distances = np.zeros_like(runner.network.distances)
    with pytest.raises(CheckError, match="feature distances"):
        validate_golden_images(runner, inspector.bundle, "fp32")


def test_drift_warns_of_rising_anomaly_scores_while_parts_still_pass(bundle, good_frames):
    inspector = Inspector(bundle)
    results, manifest = inspector.inspect_batch(good_frames), inspector.bundle.manifest
    baseline_score = manifest.distribution_check.baseline_score
    for baseline, is_warned in ((baseline_score, False), (0.5 * baseline_score, True)):
        check = replace(manifest.distribution_check, baseline_score=baseline)
        monitor = DriftMonitor(replace(manifest, distribution_check=check))
        for index in range(WINDOW_FRAME_COUNT):
            monitor.observe(results[index % len(results)])
        assert any("anomaly score" in message for message in monitor.messages) == is_warned
