"""ROI crop: removes the letterbox padding, and margins that are always empty background."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from calib.calibration.selection import is_defective
from calib.datasets import Sample
from calib.progress import iterate_with_images
from edge.core.array_types import Floats
from edge.core.errors import InputError
from edge.preprocess.input_crop import (
    CELLS_WH,
    WHOLE_FRAME,
    InputCrop,
    NormalizedBox,
    compute_cell_levels,
)
from edge.preprocess.letterbox import PreprocessSpec, to_uint8_hwc
from export.graph.pass_result import RewriteNotApplicableError
from export.lossy.candidate import Candidate
from export.model.prepare_model import PreparedModel, resize_model_input

MAX_MEASURED_IMAGES = 1000
_MIN_CONTRAST_LEVELS = 30
_FAINTEST_PERCENTILE = 2
_PADDING_CELL_COUNTS = (0, 1, 1000)  # kept on each side; the last value keeps all padding


@dataclass(frozen=True)
class ForegroundExtent:
    """The bounds of all parts and defects, and the gray-level range of the background."""

    edges: NormalizedBox = WHOLE_FRAME
    background: tuple[float, float] = (0, 255)


def find_foreground(train: Sequence[Sample], defect_ids: Collection[int]) -> ForegroundExtent:
    """Return the extent of the parts in `train`, or raise RewriteNotApplicableError.

    A margin counts as background only if it contrasts with the surface on which defects occur, as
    measured on good parts. The absence of labels in the margin is not sufficient.
    """
    samples = train[:: -(-len(train) // MAX_MEASURED_IMAGES)]
    images = iterate_with_images(samples, "locating parts")
    levels = np.array([compute_cell_levels(to_uint8_hwc(image)) for _, image in images], np.float32)
    border = np.hstack([levels[:, 0], levels[:, -1], levels[:, :, 0], levels[:, :, -1]])
    background = float(np.median(border))
    deviations = np.abs(levels - background)
    good = deviations[[not is_defective(sample, defect_ids) for sample in samples]]
    typical = np.median(good, axis=0) if len(good) else np.zeros_like(deviations[0])
    at_defects = [
        _get_neighborhood(typical, box).max()
        for sample in samples
        for class_id, box in zip(sample.class_ids, sample.boxes_xyxy, strict=True)
        if class_id in defect_ids
    ]
    contrast = float(np.percentile(at_defects, _FAINTEST_PERCENTILE)) if at_defects else 0.0
    if contrast < _MIN_CONTRAST_LEVELS:
        raise RewriteNotApplicableError("the parts do not stand out from a background")
    rows, columns = np.nonzero((deviations > contrast / 2).any(axis=0))
    cells_xyxy = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    boxes = np.vstack([cells_xyxy / (CELLS_WH * 2), *(sample.boxes_xyxy for sample in train)])
    left, top, right, bottom = np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)].tolist()
    level_range = (background - contrast / 2, background + contrast / 2)
    return ForegroundExtent((left, top, right, bottom), level_range)


def generate_crops(
    model: PreparedModel, frame_wh: tuple[int, int], extent: ForegroundExtent
) -> Iterator[Candidate]:
    """Yield crops to `extent`, tightest first; a model may need some of its padding."""
    uncropped = model.preprocess
    crops = (_compute_crop(model, frame_wh, extent, count) for count in _PADDING_CELL_COUNTS)
    for crop in dict.fromkeys(crops):
        if crop.width * crop.height < uncropped.width * uncropped.height:
            try:
                cropped = resize_model_input(model, crop)
            except InputError as error:
                raise RewriteNotApplicableError("the model's input size is fixed") from error
            yield Candidate(cropped, f"cropped to a network input of {crop.width}x{crop.height}")


def _compute_crop(
    model: PreparedModel, frame_wh: tuple[int, int], extent: ForegroundExtent, padding_cells: int
) -> PreprocessSpec:
    """Align the crop to the coarsest stride, since a network is not invariant to smaller shifts."""
    uncropped, stride = model.preprocess, model.source.head_match.head.levels[-1].stride
    transform, input_wh = uncropped.compute_transform(frame_wh), (uncropped.width, uncropped.height)
    corner = np.array([transform.left, transform.top])
    size = np.array([transform.width, transform.height])
    first, last = corner + np.reshape(extent.edges, (2, 2)) * size
    spare_cells = np.where(size < input_wh, padding_cells, 0)
    first = ((np.floor(first / stride) - spare_cells) * stride).clip(0)
    last = ((np.ceil(last / stride) + spare_cells) * stride).clip(max=input_wh)
    width, height = (last - first).astype(int).tolist()
    edges = ((np.array([first, last]) - corner) / size).clip(0, 1)
    left, top, right, bottom = edges.ravel().tolist()
    x, y = (corner - first).clip(0).astype(int).tolist()
    input_crop = InputCrop(
        (transform.width, transform.height), (left, top, right, bottom), (x, y), extent.background
    )
    return msgspec.structs.replace(uncropped, width=width, height=height, input_crop=input_crop)


def _get_neighborhood(cells: Floats, box_xyxy: Floats) -> Floats:
    left, top, right, bottom = (box_xyxy * (CELLS_WH * 2)).astype(int)
    return cells[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2]
