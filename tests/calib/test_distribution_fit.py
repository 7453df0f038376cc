from pathlib import Path

import numpy as np
import pytest

from calib.calibration.distribution import (
    MAX_IMAGE_COUNT,
    create_check,
    fit_distribution,
    select_reference_images,
)
from calib.datasets import Sample


def generate_features(seed, count):
    """Correlated channels, with a dead one, and a factor that scales the whole frame."""
    mixing, rng = np.random.default_rng(0).normal(size=(16, 16)), np.random.default_rng(seed)
    features = np.einsum("ncij,cd->ndij", rng.normal(size=(count, 16, 4, 4)), mixing)
    features += rng.normal(size=(count, 1, 1, 1))
    features[:, 0] = 0
    return features.astype(np.float32)


def compute_scores(fit, features):
    return (fit.model.compute_distances(features) / fit.limits).max(axis=1)


@pytest.mark.parametrize("count", [10, 40, 400])
def test_unseen_good_images_stay_within_twice_the_stated_rate(count):
    fits = [fit_distribution(generate_features(seed, count)) for seed in range(1, 6)]
    unseen = generate_features(99, 2000)
    assert np.mean([compute_scores(fit, unseen) > 1 for fit in fits]) < 0.01
    unseen[:, 0, 1, 2] += 20  # one cell of a channel that was always zero
    assert all((compute_scores(fit, unseen) > 1).all() for fit in fits)


@pytest.mark.parametrize("count", [1, 2, 30])
def test_identical_images_give_finite_limits(count):
    features = np.ones((count, 8, 4, 4), np.float32)
    fit = fit_distribution(features)
    assert (compute_scores(fit, features) < 1).all() and (
        compute_scores(fit, 2 * features) > 1
    ).all()


def test_threshold_rises_only_if_validation_contradicts_the_fit():
    fit = fit_distribution(generate_features(1, 50))
    assert create_check(fit, [0.5] * 198 + [1.2, 3]).threshold == 1
    assert create_check(fit, [0.5] * 150 + [1.5] * 50).threshold == pytest.approx(1.5, abs=0.02)


def create_samples(directory, count, class_ids=()):
    boxes = np.zeros((len(class_ids), 4), np.float32)
    return [Sample(Path(directory, f"{i}.png"), np.array(class_ids), boxes) for i in range(count)]


def test_reference_images_are_good_and_include_a_small_directory():
    reviewed, defective = create_samples("week-1", 7), create_samples("train", 50, [0])
    selected = select_reference_images(create_samples("good", 5000) + defective + reviewed, [], [0])
    assert len(selected) == MAX_IMAGE_COUNT and {*reviewed} <= {*selected}
    assert {*defective}.isdisjoint(selected)
    assert len(select_reference_images(defective, [], [0])) == 50
