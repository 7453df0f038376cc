"""Per-image statistics: image quality, size, chroma and defect salience."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.datasets import Sample
from calib.progress import iterate_with_images
from edge.core.array_types import Image
from edge.core.image_statistics import ImageStatistics
from edge.preprocess.letterbox import PreprocessSpec
from edge.quality.image_quality import compute_image_statistics
from edge.quality.input_limits import measure_chroma


@dataclass(frozen=True)
class SampleStatistics:
    """The statistics of one sample, which drive image selection and the bundle's limits."""

    sample: Sample
    image_statistics: ImageStatistics
    salience: float  # the minimum over the sample's boxes; infinite if it has none
    size_wh: tuple[int, int]
    chroma: int  # as `measure_chroma` returns it


def compute_sample_statistics(
    samples: Sequence[Sample], preprocess: PreprocessSpec, description: str
) -> list[SampleStatistics]:
    """Measure each sample after `preprocess`. `description` labels the progress bar."""
    input_buffer, statistics = preprocess.allocate_input(1)[0], []
    for sample, image in iterate_with_images(samples, description):
        content = preprocess.write_input(image, input_buffer).get_content(input_buffer)
        boxes = sample.boxes_xyxy * (content.shape[1::-1] * 2)
        salience = min((_compute_salience(content, *b) for b in boxes.astype(int)), default=np.inf)
        size_wh, chroma = (image.shape[1], image.shape[0]), measure_chroma(image)
        quality = compute_image_statistics(content)
        statistics.append(SampleStatistics(sample, quality, salience, size_wh, chroma))
    return statistics


def _compute_salience(image: Image, left: int, top: int, right: int, bottom: int) -> float:
    """Return contrast times size. A 2-pixel margin includes the surrounding surface."""
    patch = image[max(top - 2, 0) : bottom + 3, max(left - 2, 0) : right + 3]
    return float(patch.std(axis=(0, 1)).max() * np.sqrt(patch.size))
