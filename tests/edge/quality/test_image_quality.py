import numpy as np

from edge.quality.image_quality import ImageQualityLimits, compute_image_statistics


def test_quality_limits_ignore_blank_frames_in_dataset(frames):
    black = np.zeros_like(frames[0])
    samples = map(compute_image_statistics, [*frames, *[black] * 10])
    limits = ImageQualityLimits.from_statistics(samples)
    for frame in (black, frames[0] // 4):
        assert limits.find_limit_violation(compute_image_statistics(frame))
