"""Drift warnings. Unlike benchmarks/drift.py, these tests resample results, which is faster."""

from dataclasses import replace
from itertools import islice

import cv2
import numpy as np
import pytest
from msgspec import structs

from benchmarks.drift import accuracy, faded, tablets
from edge import Inspector
from edge.inference.drift import WINDOW_FRAME_COUNT, DriftMonitor


@pytest.fixture(scope="module")
def inspector(bundle):
    with Inspector(bundle, threads=1) as inspector:
        yield inspector


@pytest.fixture(scope="module")
def good():
    return list(islice(tablets(0, seed=0), WINDOW_FRAME_COUNT))


@pytest.fixture(scope="module")
def steady(inspector, good):
    return inspector.inspect_batch(good)


def collect_warnings(manifest, results):
    drift = DriftMonitor(manifest)
    for result in results:
        drift.observe(result)
    return drift.messages


@pytest.mark.parametrize("has_score_baseline", [True, False])
def test_drift_monitor_does_not_warn_on_steady_line(inspector, steady, frames, has_score_baseline):
    manifest, results = inspector.bundle.manifest, steady + inspector.inspect_batch(frames)
    drift = DriftMonitor(
        manifest if has_score_baseline else structs.replace(manifest, baseline_scores=None)
    )
    for index in np.random.default_rng(0).integers(len(results), size=100_000).tolist():
        drift.observe(results[index])
        assert not drift.messages


def test_drift_monitor_warns_of_fading_lamp_before_recall_falls(
    inspector, good, steady, frames, is_good
):
    manifest, minute = inspector.bundle.manifest, 14
    cv2.setRNGSeed(0)
    dim_results = inspector.inspect_batch([faded(frame, minute) for frame in good])
    assert "brightness has drifted below" in collect_warnings(manifest, steady + dim_results)[0]
    assert not collect_warnings(manifest, dim_results + steady)
    defective = [frame for frame, good in zip(frames, is_good, strict=True) if not good]
    metrics = accuracy(inspector, good[:20], defective, minute)
    assert (metrics["recall"], metrics["good_parts_held"]) == (1, 0)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("name", ["brightness", "sharpness", "red_minus_green", "blue_minus_green"])
def test_drift_monitor_warns_of_passing_frames_near_a_limit(inspector, steady, name, side):
    manifest = inspector.bundle.manifest
    near_limit = {name: manifest.image_quality_limits.get_warning_limits(0.5)[name][side]}
    results = [replace(result, look=result.look._replace(**near_limit)) for result in steady]
    assert not manifest.image_quality_limits.find_limit_violation(results[0].look)
    (message,) = collect_warnings(manifest, results)
    assert name.partition("_")[0] in message and ("below", "above")[side] in message


def test_drift_monitor_warns_of_rising_scores_but_not_of_defects(inspector, steady, frames):
    manifest = inspector.bundle.manifest
    not_passed = [result for result in inspector.inspect_batch(frames) if result.verdict != "pass"]
    assert not collect_warnings(manifest, not_passed * 20)
    scores = np.zeros(5, np.float32)
    scores[1] = manifest.classes[1].review_from * 0.9
    (message,) = collect_warnings(
        manifest, [replace(result, class_scores=scores) for result in steady * 2]
    )
    assert message.startswith("the crack score of passes has drifted above")
