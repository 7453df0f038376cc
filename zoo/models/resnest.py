"""The cigarette classifier: ResNeSt with h-swish in its split attention."""

import math
import random
from pathlib import Path
from typing import override

import timm
from msgspec import structs
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import SplitAttn
from torch import nn
from torch.nn import functional

from edge.core.errors import InputError
from zoo.data.merging import TrainingData
from zoo.tasks.classification import ClassificationTask
from zoo.tasks.config import Stage, TrainingConfig
from zoo.tasks.training_task import Batch
from zoo.weights.pretrained import translate_hub_errors

INPUT_PIXELS = 256 * 256
SCALES = (0.75, 0.875, 1.0, 1.125, 1.25)
_STRIDE_PX = 32


def build_model(backbone: str, class_count: int, pretrained: bool = False) -> nn.Module:
    """Return the timm model `backbone`, with h-swish activations in its split attention."""
    model = timm.create_model(backbone, pretrained, num_classes=class_count)
    for attention in [module for module in model.modules() if isinstance(module, SplitAttn)]:
        attention.act0, attention.act1 = nn.Hardswish(), nn.Hardswish()
    return model


def compute_input_size(frame_wh: tuple[int, int]) -> tuple[int, int]:
    """Return INPUT_PIXELS at the frame's aspect ratio; a square would squeeze a rod 8 times."""
    scale = math.sqrt(INPUT_PIXELS / math.prod(frame_wh))
    width, height = (max(round(side * scale / _STRIDE_PX), 1) * _STRIDE_PX for side in frame_wh)
    return width, height


class Resnest(ClassificationTask):
    """Multi-scale training of ResNeSt from ImageNet weights."""

    name = "resnest"
    default_config = TrainingConfig(
        epochs=50, batch=16, lr=3e-4, optimizer="adam", backbone="resnest50d"
    )
    is_on_hub = True
    mean, std = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    @classmethod
    @override
    def resolve_config(cls, config: TrainingConfig, data: TrainingData) -> TrainingConfig:
        backbones = timm.list_models("resnest*")
        if config.backbone not in backbones:
            raise InputError(f"--backbone {config.backbone}: give one of {', '.join(backbones)}")
        size = config.size if all(config.size) else compute_input_size(data.frame_wh)
        return super().resolve_config(structs.replace(config, size=size), data)

    @override
    def build_network(self, pretrained: bool = False) -> nn.Module:
        return build_model(str(self.config.backbone), len(self.data.class_names), pretrained)

    @override
    def load_pretrained(self, weights: Path | None) -> None:
        super().load_pretrained(weights)
        if not weights:
            with translate_hub_errors(str(self.config.backbone)):
                self.networks["model"] = self.build_network(pretrained=True)

    @override
    def get_stages(self, has_weights: bool) -> list[Stage]:
        """Train the new classifier first, so that its random start does not harm the features."""
        epochs = self.config.epochs
        classifier_epochs = min(-(-epochs // 10), epochs - 1) if has_weights else 0
        trunk = tuple(name for name, _ in self.networks["model"].named_children() if name != "fc")
        return [
            self.config.create_stage("classifier", epochs=classifier_epochs, frozen=trunk),
            self.config.create_stage("all layers", epochs=epochs - classifier_epochs),
        ]

    @override
    def collate(self, items: list[Batch]) -> Batch:
        batch = super().collate(items)
        if self.config.augment == "published":
            batch["img"] = functional.interpolate(
                batch["img"], scale_factor=random.choice(SCALES), mode="bilinear"
            )
        return batch
