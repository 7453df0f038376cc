"""Reads the output of `flawgate-edge inspect --json` from a device, for scoring on the host."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np

from calib.evaluation.predictions import Prediction
from edge.bundle.directory import Bundle
from edge.core.array_types import Floats
from edge.core.detections import Detections
from edge.core.errors import InputError
from edge.io.text import read_text


class _ImageResult(msgspec.Struct):
    path: str
    class_scores: list[float | None]  # null for NaN
    boxes_xyxy: list[tuple[float, float, float, float]]
    scores: list[float]
    class_ids: list[int]


class _InspectOutput(msgspec.Struct):
    backend: str
    precision: str
    bundle: str
    min_score: float | None
    results: list[_ImageResult]


@dataclass(frozen=True)
class DeviceResults:
    """A device's predictions, which list only detections at or above `score_thresholds`."""

    description: str
    score_thresholds: Floats
    predictions: list[Prediction]


def read_device_results(
    path: Path, bundle: Bundle, reference: Sequence[Prediction]
) -> DeviceResults:
    """Read the result for each image of `reference` from `path`.

    Raises InputError if the file is invalid, is from another bundle, or lacks an image.
    """
    try:
        output = msgspec.json.decode(read_text(path), type=_InspectOutput)
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path}: not the output of `inspect --json` ({error}); save it again"
        ) from error
    if output.bundle != bundle.sha256:
        raise InputError(f"{path}: is from another bundle; inspect again with {bundle.directory}")
    results_by_name: dict[str, list[_ImageResult]] = {}
    for result in output.results:
        results_by_name.setdefault(PurePosixPath(result.path).name, []).append(result)
    predictions = []
    for prediction in reference:
        image = prediction.sample.path
        result = _find_image_result(path, image, results_by_name.get(image.name, []))
        detections = Detections(
            np.array(result.boxes_xyxy, np.float32).reshape(-1, 4),
            np.array(result.scores, np.float32),
            np.array(result.class_ids, np.int64),
        )
        predictions.append(
            replace(
                prediction,
                top_scores=np.array(result.class_scores, np.float32),
                detections=detections,
            )
        )
    thresholds = bundle.manifest.create_verdict_policy().get_reporting_thresholds(output.min_score)
    description = f"{output.backend} {output.precision}, from {path.name}"
    return DeviceResults(description, thresholds, predictions)


def _find_image_result(
    origin: Path, image: Path, candidates: Sequence[_ImageResult]
) -> _ImageResult:
    """Match by the longest common path suffix, since the device has its own image directory."""
    suffix_lengths = [
        _count_common_suffix(PurePosixPath(result.path), image) for result in candidates
    ]
    if not suffix_lengths or suffix_lengths.count(max(suffix_lengths)) > 1:
        count = "several results that could be" if suffix_lengths else "no result"
        raise InputError(f"{origin}: has {count} for {image}; inspect just the validation images")
    return candidates[suffix_lengths.index(max(suffix_lengths))]


def _count_common_suffix(first: PurePosixPath, second: Path) -> int:
    pairs = zip(reversed(first.parts), reversed(second.parts), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
