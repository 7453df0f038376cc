"""The steel strip detector: YOLOv8n with a VanillaNet backbone, space-to-depth and CARAFE.

Its layer table is not published. The channel counts here meet the published budgets.
"""

import itertools
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import Conv, Focus
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import initialize_weights

from zoo.tasks.config import Stage, TrainingConfig
from zoo.tasks.detection import UltralyticsDetectionTask


class VanillaBlock(nn.Sequential):
    """A VanillaNet block, with no branch or shortcut. It halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(
            Conv(in_channels, in_channels, act=nn.LeakyReLU(0.1)),
            Conv(in_channels, out_channels, act=False),
            nn.MaxPool2d(2),
            # VanillaNet's series activation, a learned sum of the ReLUs around each pixel.
            nn.ReLU(),
            Conv(out_channels, out_channels, 7, g=out_channels, act=False),
        )


class Carafe(nn.Module):
    """CARAFE 2x upsampling: each output pixel predicts weights for its input `window`."""

    def __init__(self, channels: int, window: int = 5, hidden: int = 64) -> None:
        super().__init__()
        self.window = window
        self.weigh = nn.Sequential(
            Conv(channels, hidden), nn.Conv2d(hidden, 4 * window**2, 3, 1, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        batch_size, channels, height, width = map(int, features.shape)
        weights = self.weigh(features).permute(0, 2, 3, 1).reshape(batch_size, height, width, 4, -1)
        # Channels-last slices train over twice as fast on a CPU as `unfold` does.
        padded = functional.pad(features, [self.window // 2] * 4).permute(0, 2, 3, 1)
        shifts = itertools.product(range(self.window), repeat=2)
        neighbors = torch.stack([padded[:, y : y + height, x : x + width] for y, x in shifts], 3)
        blocks = (weights.softmax(4) @ neighbors).reshape(batch_size, height, width, 2, 2, channels)
        upsampled = blocks.transpose(2, 3).reshape(batch_size, 2 * height, -1, channels)
        return upsampled.permute(0, 3, 1, 2)


def build_model(class_count: int) -> DetectionModel:
    """Return YOLOv8n with its backbone and its upsampling layers replaced."""
    model = DetectionModel("yolov8n.yaml", nc=class_count, verbose=False)
    # Keyed by YOLOv8's layer index. Layer 0 is kept, and the neck reads layers 4, 6 and 9.
    layers = {index: nn.Identity() for index in range(1, 10)} | {
        1: Focus(16, 32),  # space-to-depth, then a 1x1 convolution
        4: VanillaBlock(32, 64),
        6: VanillaBlock(64, 128),
        9: VanillaBlock(128, 256),
        10: Carafe(256),
        13: Carafe(128),
    }
    for index, layer in layers.items():
        layer.i, layer.f = index, -1  # Ultralytics' layer index and input layer
        initialize_weights(layer)
        model.model[index] = layer
    return model


class Yolov8Vsc(UltralyticsDetectionTask):
    """Trains in one stage. No pretrained weights exist for this architecture."""

    name = "yolov8-vsc"
    default_config = TrainingConfig(epochs=300, batch=16, lr=0.01, optimizer="sgd", size=(640, 640))

    @override
    def build_network(self) -> nn.Module:
        return build_model(len(self.data.class_names))

    @override
    def get_stages(self, has_weights: bool) -> list[Stage]:
        return [self.config.create_stage("training")]
