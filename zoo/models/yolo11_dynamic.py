"""The tablet detector: YOLO11 with dynamic convolutions, built on unmodified Ultralytics."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, override

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import Bottleneck
from ultralytics.nn.tasks import DetectionModel, yaml_model_load
from ultralytics.utils.torch_utils import initialize_weights

from calib.datasets import Sample
from edge.core.array_types import Floats
from edge.core.errors import InputError
from zoo.data.merging import TrainingData
from zoo.models.visualization import plot_attention
from zoo.tasks.config import Stage, TrainingConfig
from zoo.tasks.detection import UltralyticsDetectionTask
from zoo.weights.pretrained import translate_hub_errors

BLOCK_LAYERS = (2, 4, 6, 8, 13, 16, 19, 22)  # YOLO11's C3k2 blocks
DYNAMIC_LAYERS = (2, 4, 8)
BACKGROUND_FRACTION = 0.3  # of an epoch's images
PASTED_FRACTION = 0.1  # of an epoch's defective images
RARE_FRACTION = 0.5  # a class is rare below this fraction of the largest class's images


class DynamicConv(nn.Module):
    """A 3x3 convolution with a per-image mix of `expert_count` kernels, BatchNorm and SiLU."""

    def __init__(self, in_channels: int, out_channels: int, expert_count: int = 4) -> None:
        super().__init__()
        hidden = max(in_channels // 4, 8)
        self.attention = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(in_channels, hidden),
            nn.ReLU(),
            nn.Linear(hidden, expert_count),
            nn.Softmax(dim=1),
        )
        # Stored in four dimensions: Ultralytics' channels-last predictor fails on five.
        shape = (expert_count * out_channels, in_channels, 3, 3)
        self.kernels = nn.Parameter(0.05 * torch.randn(shape))
        self.biases = nn.Parameter(torch.zeros(expert_count, out_channels))
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, images: Tensor) -> Tensor:
        batch_size, in_channels, height, width = map(int, images.shape)
        expert_count, out_channels = map(int, self.biases.shape)
        weights = self.attention(images)
        bank = self.kernels.reshape(expert_count, out_channels, in_channels, 3, 3)
        kernels = torch.einsum("bk,kocij->bocij", weights, bank).reshape(-1, in_channels, 3, 3)
        biases = torch.einsum("bk,ko->bo", weights, self.biases).reshape(-1)
        stacked = images.reshape(1, batch_size * in_channels, height, width)
        mixed = functional.conv2d(stacked, kernels, biases, padding=1, groups=batch_size)
        return functional.silu(self.norm(mixed.reshape(batch_size, out_channels, height, width)))


def build_model(
    class_count: int, width: float = 0.25, layers: Sequence[int] = DYNAMIC_LAYERS, experts: int = 4
) -> DetectionModel:
    """Return YOLO11 with dynamic `layers`. With none, and a `width` of 0.25, it is YOLO11n."""
    config = yaml_model_load("yolo11n.yaml")
    depth, _, max_channels = config["scales"]["n"]
    config["scales"] = {"n": [depth, width, max_channels]}
    model = DetectionModel(config, nc=class_count, verbose=False)
    for index in layers:
        block = model.model[index]
        # As published: plain bottlenecks, and a shortcut only in the deepest layer.
        bottleneck = Bottleneck(block.c, block.c, shortcut=index == DYNAMIC_LAYERS[-1], e=0.5)
        bottleneck.cv2 = DynamicConv(block.c // 2, block.c, experts)
        initialize_weights(bottleneck)
        block.m = nn.ModuleList([bottleneck])
    return model


def sample_published_mix(
    samples: Sequence[Sample], fresh: Sequence[int], rng: np.random.Generator
) -> list[int]:
    """Return one epoch's dataset indices, in the published proportions.

    Rare classes appear twice, and pasted defects are added. Backgrounds fill BACKGROUND_FRACTION of
    the epoch, starting with the `fresh` indices.
    """
    labels = [set(sample.class_ids.tolist()) for sample in samples]
    counts = Counter(class_id for classes in labels for class_id in classes)
    rare = {
        class_id
        for class_id, count in counts.items()
        if count < RARE_FRACTION * max(counts.values())
    }
    indices = [index for index, classes in enumerate(labels) if classes]
    indices += [index for index, classes in enumerate(labels) if classes & rare]
    donors = rng.choice(indices, round(len(indices) * PASTED_FRACTION / (1 - PASTED_FRACTION)))
    indices += (len(samples) + donors).tolist()
    fresh_set = set(fresh)
    good = [index for index in rng.permutation(len(samples)).tolist() if not labels[index]]
    good.sort(key=lambda index: index not in fresh_set)
    background_count = round(len(indices) * BACKGROUND_FRACTION / (1 - BACKGROUND_FRACTION))
    return indices + np.resize(good, background_count if good else 0).tolist()


class Yolo11Dynamic(UltralyticsDetectionTask):
    """Trains from YOLO11n's weights, with an optional second stage at another size."""

    name = "yolo11-dynamic"
    default_config = TrainingConfig(
        epochs=300,
        batch=16,
        lr=0.01,
        optimizer="sgd",
        size=(640, 640),
        width=0.25,
        experts=4,
        layers=DYNAMIC_LAYERS,
        second_size=0,
    )
    is_on_hub = True
    augmentation: ClassVar = {"hsv_h": 0.01, "hsv_s": 0.3, "hsv_v": 0.3, "degrees": 15.0}

    @classmethod
    @override
    def resolve_config(cls, config: TrainingConfig, data: TrainingData) -> TrainingConfig:
        if set(config.layers or ()) - set(BLOCK_LAYERS):
            raise InputError(f"--layers takes C3k2 blocks; give some of {BLOCK_LAYERS}")
        return super().resolve_config(config, data)

    @override
    def build_network(self) -> nn.Module:
        width, layers, experts = self.config.width, self.config.layers, self.config.experts
        assert width and experts and layers is not None
        return build_model(len(self.data.class_names), width, layers, experts)

    @override
    def load_pretrained(self, weights: Path | None) -> None:
        with translate_hub_errors("YOLO11n"):
            weights = weights or Path(hf_hub_download("Ultralytics/YOLO11", "yolo11n.pt"))
        super().load_pretrained(weights)

    @override
    def get_stages(self, has_weights: bool) -> list[Stage]:
        config = self.config
        if not config.second_size:
            return [config.create_stage("training")]
        second_epochs = -(-config.epochs // 3)
        return [
            config.create_stage("first size", epochs=config.epochs - second_epochs),
            config.create_stage("second size", epochs=second_epochs, size_wh=config.final_size_wh),
        ]

    @override
    def sample_indices(self, rng: np.random.Generator) -> Sequence[int]:
        return sample_published_mix(self.data.train, self.data.fresh, rng)

    @override
    def plot_visualizations(self) -> dict[str, bytes]:
        """Plot each dynamic layer's attention over the validation images of each class."""
        val = self.data.val
        class_masks = {
            name: [class_id in sample.class_ids for sample in val]
            for class_id, name in enumerate(self.data.class_names)
        } | {"no label": [not sample.class_ids.size for sample in val]}
        layers = {
            f"layer {index}": {
                name: weights[mask] for name, mask in class_masks.items() if any(mask)
            }
            for index, weights in self._collect_attention().items()
        }
        return {"attention": plot_attention(layers)} if layers else {}

    def _collect_attention(self) -> dict[int, Floats]:
        """Return each dynamic layer's attention weights, as (validation image, kernel)."""
        network = self.copy_for_export().requires_grad_(False)
        outputs: dict[int, list[Tensor]] = {index: [] for index in self.config.layers or ()}
        for index, rows in outputs.items():
            attention = network.model[index].m[0].cv2.attention
            attention.register_forward_hook(lambda _, __, output, rows=rows: rows.append(output))
        for sample in self.data.val if outputs else ():
            network(self.load_input(sample))
        return {index: torch.cat(rows).cpu().numpy() for index, rows in outputs.items()}
