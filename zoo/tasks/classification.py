"""The base class of the classifiers: one label per image, flip augmentation and accuracy."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched
from typing import override

import numpy as np
import torch
from msgspec import structs
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, default_collate

from calib.datasets import Sample
from calib.datasets.dataset import DEFECT_FREE
from zoo.data.merging import TrainingData
from zoo.tasks.config import Stage, TrainingConfig
from zoo.tasks.device import DEVICE
from zoo.tasks.training_task import Batch, TrainingTask

BRIGHTNESS_JITTER = 0.15
_EVALUATION_BATCH_SIZE = 32


class ClassificationTask(TrainingTask):
    """Trains with cross-entropy, on images that are stretched to the input size."""

    is_classifier = True
    metric = "accuracy"
    resize_mode = "stretch"

    @classmethod
    @override
    def resolve_config(cls, config: TrainingConfig, data: TrainingData) -> TrainingConfig:
        if DEFECT_FREE in set(data.class_names) - set(config.good):
            return structs.replace(config, good=(*config.good, DEFECT_FREE))
        return config

    @cached_property
    def load_image(self) -> Callable[[Sample], Tensor]:
        """A cached function that returns a sample's resized uint8 image."""
        size_wh = self.config.size
        return self.cache_images(lambda sample: self.preprocess_sample(sample, size_wh)[0], size_wh)

    def get_class_id(self, sample: Sample) -> int:
        """Return the image's label. With several boxes, it is the class of the first defect."""
        return int(min(sample.class_ids, key=lambda index: index not in self.policy.defect_ids))

    @override
    def create_batches(self, stage: Stage, epoch: int, rng: np.random.Generator) -> DataLoader:
        indices = range(len(self.data.train))
        return self.create_loader(_AugmentedDataset(self), indices, stage, rng, self.collate)

    def collate(self, items: list[Batch]) -> Batch:
        """Stack `items` into a batch. Subclasses add batch-level augmentation here."""
        return default_collate(items)

    @override
    def compute_loss(self, stage: Stage, outputs: Tensor, batch: Batch) -> Tensor:
        return functional.cross_entropy(outputs, batch["class_id"].to(DEVICE))

    @override
    def evaluate(self, network: nn.Module, size_wh: tuple[int, int]) -> float:
        predicted = self.compute_logits(network, self.data.val).argmax(1).tolist()
        return 100 * float(np.equal(predicted, list(map(self.get_class_id, self.data.val))).mean())

    def compute_logits(self, network: nn.Module, samples: Sequence[Sample]) -> Tensor:
        """Return the logits of `samples`, without augmentation or gradients."""
        # A DataLoader would consume a random number, and so change a resumed epoch.
        images = map(self.load_image, samples)
        batches = map(torch.stack, batched(images, _EVALUATION_BATCH_SIZE, strict=False))
        with torch.no_grad():
            return torch.cat([network.eval()(self.normalize_images(batch)) for batch in batches])


class _AugmentedDataset(Dataset):
    def __init__(self, task: ClassificationTask) -> None:
        self._task, self._load_image = task, task.load_image

    def __getitem__(self, index: int) -> Batch:
        sample = self._task.data.train[index]
        *flips, brightness = torch.rand(3).tolist()
        image = self._load_image(sample).flip([1 + i for i in (0, 1) if flips[i] < 0.5])
        image = (image * (1 + BRIGHTNESS_JITTER * (2 * brightness - 1))).clamp(max=255)
        return {"img": image, "class_id": self._task.get_class_id(sample), "index": index}
