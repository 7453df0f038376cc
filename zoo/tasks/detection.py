"""The base classes of the detectors: Ultralytics' augmentation and the runtime's decoding."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from ultralytics.cfg import get_cfg
from ultralytics.utils.loss import v8DetectionLoss

from calib.evaluation.average_precision import match_detections
from calib.evaluation.predictions import Prediction
from edge.core.errors import InputError
from edge.heads import YoloHead
from edge.heads.base import MIN_REPORTED_SCORE, Level
from edge.heads.detector import DetectorHead
from zoo.data.detection_dataset import AugmentedDetectionDataset, load_resized
from zoo.data.merging import TrainingData
from zoo.tasks.config import Stage, TrainingConfig
from zoo.tasks.training_task import Batch, TrainingTask

STRIDES = (8, 16, 32)
ULTRALYTICS_LICENSE = {"license": "AGPL-3.0 (https://ultralytics.com/license)"}
# Resampling blurs a crack that is one pixel wide, and a hue shift can itself be a defect.
LIGHT_AUGMENTATION = {
    **dict.fromkeys(("mosaic", "scale", "translate", "hsv_h", "hsv_s"), 0.0),
    "hsv_v": 0.15,
    "flipud": 0.5,
}
NO_MOSAIC_FRACTION = 0.1  # a stage's last epochs have no mosaic, like production frames


class DetectionTask(TrainingTask):
    """Trains on square letterboxed images, and evaluates mAP50 with the runtime's own head."""

    is_classifier = False
    metric = "mAP50"
    license_metadata = ULTRALYTICS_LICENSE
    head_type: ClassVar[type[DetectorHead]]
    augmentation: ClassVar[dict[str, float]] = {}  # overrides of Ultralytics' defaults

    def __init__(self, config: TrainingConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self._get_image_loader = lru_cache(1)(
            lambda size_wh: self.cache_images(partial(load_resized, side_px=size_wh[0]), size_wh)
        )

    @classmethod
    @override
    def resolve_config(cls, config: TrainingConfig, data: TrainingData) -> TrainingConfig:
        sides = (*config.size, config.second_size or config.size[0])
        if config.size[0] != config.size[1] or any(s % STRIDES[-1] or s < 64 for s in sides):
            raise InputError(
                f"--size: {cls.name} needs a square size, a multiple of 32 and at least 64; try 640"
            )
        return config

    @abstractmethod
    def split_outputs(self, outputs: Any) -> tuple[Tensor, Tensor]:
        """Return the class logits and the raw boxes, each as (batch, channel, anchor point)."""

    def sample_indices(self, rng: np.random.Generator) -> Sequence[int]:
        """Return the `AugmentedDetectionDataset` indices of one epoch."""
        return range(len(self.data.train))

    @override
    def create_batches(self, stage: Stage, epoch: int, rng: np.random.Generator) -> DataLoader:
        overrides = LIGHT_AUGMENTATION if self.config.augment == "light" else self.augmentation
        if epoch >= stage.epochs - round(NO_MOSAIC_FRACTION * stage.epochs):
            overrides = {**overrides, "mosaic": 0.0}
        load, augmentation = self._get_image_loader(stage.size_wh), get_cfg(overrides=overrides)
        dataset = AugmentedDetectionDataset(self.data, load, stage.size_wh[0], augmentation)
        return self.create_loader(dataset, self.sample_indices(rng), stage, rng, dataset.collate_fn)

    @override
    def evaluate(self, network: nn.Module, size_wh: tuple[int, int]) -> float:
        levels = tuple(Level(size_wh[0] // s, size_wh[1] // s, s) for s in STRIDES)
        head, class_count = self.head_type(levels), len(self.data.class_names)
        predictions, score_thresholds = [], np.full(class_count, MIN_REPORTED_SCORE, "f4")
        for sample in self.data.val:
            image, transform = self.preprocess_sample(sample, size_wh)
            with torch.no_grad():
                outputs = self.split_outputs(network(self.normalize_images(image[None])))
            logits, raw_boxes = (output[0].cpu().numpy() for output in outputs)
            scores = head.compute_scores(logits)
            decode_boxes = partial(head.decode_boxes, raw_boxes)
            detections = head.list_detections(scores, decode_boxes, transform, score_thresholds)
            predictions.append(Prediction(sample, transform.frame_wh, scores.max(1), detections))
        sample_weights = np.ones(len(predictions), np.int64)
        class_matches = match_detections(predictions, class_count)
        class_aps = [matches.average_precision(sample_weights) for matches in class_matches]
        return float(np.ma.masked_invalid(class_aps).mean() or 0)


class UltralyticsDetectionTask(DetectionTask):
    """Trains a modified `DetectionModel` with Ultralytics' loss."""

    head_type = YoloHead
    resize_mode = "centre"

    @override
    def compute_loss(self, stage: Stage, outputs: Any, batch: Batch) -> Tensor:
        return self._criterion(outputs, batch)[0].sum()

    @override
    def split_outputs(self, outputs: Any) -> tuple[Tensor, Tensor]:
        _, raw = outputs
        return raw["scores"], raw["boxes"]

    @override
    def copy_for_export(self) -> nn.Module:
        return copy_with_export_head(self.networks["model"])

    @cached_property
    def _criterion(self) -> Any:
        self.networks["model"].args = get_cfg()
        return v8DetectionLoss(self.networks["model"])


def copy_with_export_head(network: nn.Module) -> nn.Module:
    """Return a copy of an Ultralytics network that outputs only its decoded tensor."""
    copy = deepcopy(network).eval()
    head = copy.model[-1]
    head.export, head.format, head.shape = True, "onnx", None  # no shape: no cached anchors
    return copy
