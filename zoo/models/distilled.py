"""The pellet classifier: a small residual student, distilled from several ImageNet teachers."""

import textwrap
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import override

import timm
import torch
from msgspec import structs
from timm.layers import make_divisible
from torch import Tensor, nn
from torch.nn import functional

from edge.core.errors import InputError
from zoo.data.merging import TrainingData
from zoo.models.visualization import compute_grad_cam, plot_heat_maps
from zoo.tasks.classification import ClassificationTask
from zoo.tasks.config import Stage, TrainingConfig
from zoo.tasks.training_task import Batch
from zoo.weights.pretrained import translate_hub_errors

CHANNELS = (64, 128, 256, 448)  # unpublished; 6.5 M parameters against the published 6.43 M
TEMPERATURE = 4.0
SOFT_LOSS_WEIGHT = 0.5  # weight of the distillation term in the loss
TEACHER_LR = 1e-4
EPOCHS_PER_CYCLE = 25
_HEAT_MAPS_PER_CLASS = 6


def _create_conv_bn(in_channels: int, out_channels: int) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(out_channels)]


def _create_activation() -> nn.Module:
    return nn.LeakyReLU(0.1)


class Residual(nn.Module):
    """Two 3x3 convolutions with an identity shortcut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_create_conv_bn(channels, channels),
            _create_activation(),
            *_create_conv_bn(channels, channels),
        )
        self.activation = _create_activation()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(features + self.branch(features))


class Student(nn.Module):
    """Ten convolutions, six of them in three residual blocks, and four max-pools."""

    def __init__(self, channels: int, class_count: int, width: float = 1.0) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for depth, full_channels in enumerate(CHANNELS):
            in_channels, channels = channels, make_divisible(full_channels * width, 4)
            layers += [*_create_conv_bn(in_channels, channels), _create_activation()]
            layers += [Residual(channels), nn.MaxPool2d(2)] if depth else [nn.MaxPool2d(2)]
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(channels, 64),
            _create_activation(),
            nn.Linear(64, class_count),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class Teacher(nn.Module):
    """A timm backbone with a new linear classifier, since VGG's own has 120 M parameters."""

    def __init__(self, name: str, channels: int, class_count: int, pretrained: bool) -> None:
        super().__init__()
        name, _, file = name.partition("=")
        self.trunk = timm.create_model(
            name,
            pretrained,
            pretrained_cfg_overlay={"file": file} if file else None,
            in_chans=channels,
            features_only=True,
            out_indices=(-1,),
        )
        self.classify = nn.Linear(self.trunk.feature_info.channels()[0], class_count)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.trunk(images)[0].mean((2, 3)))


def compute_soft_targets(teachers_logits: Sequence[Tensor]) -> Tensor:
    """Average the teachers' softened probabilities; in mean logits, one teacher can dominate."""
    return (torch.stack(list(teachers_logits)) / TEMPERATURE).softmax(-1).mean(0)


def compute_distillation_loss(logits: Tensor, targets: Tensor, class_ids: Tensor) -> Tensor:
    """Return the weighted sum of KL divergence from `targets` and cross-entropy."""
    softened = functional.log_softmax(logits / TEMPERATURE, 1)
    # Softening scales the gradient by 1 / TEMPERATURE**2.
    soft = TEMPERATURE**2 * functional.kl_div(softened, targets, reduction="batchmean")
    hard = functional.cross_entropy(logits, class_ids)
    return SOFT_LOSS_WEIGHT * soft + (1 - SOFT_LOSS_WEIGHT) * hard


class Distilled(ClassificationTask):
    """Fine-tunes each teacher, then trains the student on their soft targets."""

    name = "distilled"
    default_config = TrainingConfig(
        epochs=100,
        batch=64,
        lr=1e-4,
        optimizer="adam",
        size=(50, 50),
        width=1.0,
        teachers=("vgg16", "vgg19", "resnet18"),
    )
    mean, std = (0.45,), (0.225,)  # ImageNet's channel averages, which the teachers expect

    def __init__(self, config: TrainingConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self._teachers = {f"teacher {i}": name for i, name in enumerate(config.teachers or (), 1)}
        self._add_teachers(pretrained=False)

    @classmethod
    @override
    def resolve_config(cls, config: TrainingConfig, data: TrainingData) -> TrainingConfig:
        for teacher in config.teachers or ():
            if not timm.is_model(teacher.partition("=")[0]):
                raise InputError(f"--teachers {teacher}: timm has no such model; try resnet18")
        if not config.is_fine_tune:
            config = structs.replace(config, channels=1 if data.is_gray else 3)
        return super().resolve_config(config, data)

    @override
    def build_network(self) -> nn.Module:
        return Student(self.config.channels, len(self.data.class_names), self.config.width or 1)

    @override
    def load_pretrained(self, weights: Path | None) -> None:
        super().load_pretrained(weights)
        self._add_teachers(pretrained=True)

    @override
    def get_stages(self, has_weights: bool) -> list[Stage]:
        config = self.config
        overrides = {"epochs": -(-config.epochs // 5), "lr": TEACHER_LR, "optimizer": "adam"}
        return [
            *(
                config.create_stage(f"{key} ({name.partition('=')[0]})", network=key, **overrides)
                for key, name in self._teachers.items()
            ),
            config.create_stage("student", cycles=max(config.epochs // EPOCHS_PER_CYCLE, 1)),
        ]

    @override
    def compute_loss(self, stage: Stage, outputs: Tensor, batch: Batch) -> Tensor:
        if stage.network in self._teachers or not self._teachers:
            return super().compute_loss(stage, outputs, batch)
        class_ids = batch["class_id"].to(outputs.device)
        return compute_distillation_loss(outputs, self._soft_targets[batch["index"]], class_ids)

    @override
    def plot_visualizations(self) -> dict[str, bytes]:
        student = self.networks["model"].eval()
        layer, rows = student.features[-2], {}
        for class_id, name in enumerate(self.data.class_names):
            samples = [sample for sample in self.data.val if self.get_class_id(sample) == class_id]
            rows[name] = [
                (self.load_image(s), compute_grad_cam(student, layer, self.load_input(s), class_id))
                for s in samples[:_HEAT_MAPS_PER_CLASS]
            ]
        return {"gradcam": plot_heat_maps(rows)}

    @cached_property
    def _soft_targets(self) -> Tensor:
        """Computed once, since augmentation does not change the class and teachers are slow."""
        teachers = [self.networks[key] for key in self._teachers]
        logits = [self.compute_logits(teacher, self.data.train) for teacher in teachers]
        return compute_soft_targets(logits)

    def _add_teachers(self, pretrained: bool) -> None:
        channels, class_count = self.config.channels, len(self.data.class_names)
        blank = torch.zeros(1, channels, *self.config.size[::-1])
        for key, name in self._teachers.items():
            hub_errors = translate_hub_errors(name, "--teachers NAME=FILE")
            try:
                with nullcontext() if "=" in name else hub_errors:
                    self.networks[key] = Teacher(name, channels, class_count, pretrained)
                self.networks[key].eval()(blank)
            except InputError:
                raise
            except Exception as error:  # timm has no exception class of its own
                cause = textwrap.shorten(str(error), 200)
                raise InputError(
                    f"--teachers {name}: cannot be used ({cause}); give a convolutional network "
                    "such as resnet18, and after `=` a file of its own weights"
                ) from error
