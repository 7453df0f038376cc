"""The metal surface detector: YOLOX. Modules keep the upstream names, so that its weights load."""

import math
from copy import deepcopy
from pathlib import Path
from typing import ClassVar, override

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import C3, SPP, Conv, Focus
from ultralytics.utils.ops import xywh2xyxy
from ultralytics.utils.torch_utils import initialize_weights

from edge.heads import YoloxHead
from zoo.models.simota import compute_yolox_loss, create_anchors
from zoo.tasks.config import Stage, TrainingConfig
from zoo.tasks.detection import STRIDES, DetectionTask
from zoo.tasks.training_task import Batch
from zoo.weights.pretrained import load_weights

PRIOR = 0.01  # the initial score, so that negative anchors do not dominate the first steps
FROZEN_FRACTION = 400 / 450  # of the epochs


class Darknet(nn.Module):
    """The CSPDarknet backbone. It outputs features at strides 8, 16 and 32."""

    def __init__(self, base_channels: int) -> None:
        super().__init__()

        def create_stage(in_channels: int, depth: int) -> nn.Module:
            channels = 2 * in_channels
            return nn.Sequential(Conv(in_channels, channels, 3, 2), C3(channels, channels, depth))

        self.stem = Focus(3, base_channels, 3)
        self.dark2 = create_stage(base_channels, 1)
        self.dark3 = create_stage(2 * base_channels, 3)
        self.dark4 = create_stage(4 * base_channels, 3)
        top = 16 * base_channels
        self.dark5 = nn.Sequential(
            Conv(8 * base_channels, top, 3, 2), SPP(top, top), C3(top, top, 1, False)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.dark3(self.dark2(self.stem(images)))
        middle = self.dark4(fine)
        return fine, middle, self.dark5(middle)


class PathAggregation(nn.Module):
    """The backbone and its PAFPN neck."""

    def __init__(self, base_channels: int) -> None:
        super().__init__()
        fine, middle, coarse = 4 * base_channels, 8 * base_channels, 16 * base_channels
        self.backbone = Darknet(base_channels)
        self.lateral_conv0, self.C3_p4 = Conv(coarse, middle), C3(coarse, middle, 1, False)
        self.reduce_conv1, self.C3_p3 = Conv(middle, fine), C3(middle, fine, 1, False)
        self.bu_conv2, self.C3_n3 = Conv(fine, fine, 3, 2), C3(middle, middle, 1, False)
        self.bu_conv1, self.C3_n4 = Conv(middle, middle, 3, 2), C3(coarse, coarse, 1, False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def upsample(features: Tensor) -> Tensor:
            return functional.interpolate(features, scale_factor=2.0)

        fine, middle, coarse = self.backbone(images)
        coarse = self.lateral_conv0(coarse)
        middle = self.reduce_conv1(self.C3_p4(torch.cat([upsample(coarse), middle], 1)))
        fine = self.C3_p3(torch.cat([upsample(middle), fine], 1))
        middle = self.C3_n3(torch.cat([self.bu_conv2(fine), middle], 1))
        return fine, middle, self.C3_n4(torch.cat([self.bu_conv1(middle), coarse], 1))


class DecoupledHead(nn.Module):
    """At each level, one branch for the classes, and another for the box and its objectness."""

    def __init__(self, base_channels: int, class_count: int) -> None:
        super().__init__()
        hidden = 4 * base_channels
        self.stems = nn.ModuleList(Conv(base_channels * stride // 2, hidden) for stride in STRIDES)
        self.cls_convs, self.reg_convs = (
            nn.ModuleList(
                nn.Sequential(Conv(hidden, hidden, 3), Conv(hidden, hidden, 3)) for _ in STRIDES
            )
            for _ in range(2)
        )
        self.reg_preds, self.obj_preds, self.cls_preds = (
            nn.ModuleList(nn.Conv2d(hidden, outputs, 1) for _ in STRIDES)
            for outputs in (4, 1, class_count)
        )
        for layer in (*self.obj_preds, *self.cls_preds):
            nn.init.constant_(layer.bias, math.log(PRIOR / (1 - PRIOR)))
        self.applies_sigmoid = False

    def forward(self, levels: tuple[Tensor, ...]) -> Tensor:
        """Return (batch, anchor point, raw box + objectness + classes)."""
        outputs = []
        for index, level in enumerate(levels):
            shared = self.stems[index](level)
            box_features = self.reg_convs[index](shared)
            class_features = self.cls_convs[index](shared)
            logits = [self.obj_preds[index](box_features), self.cls_preds[index](class_features)]
            logits = [part.sigmoid() for part in logits] if self.applies_sigmoid else logits
            outputs.append(torch.cat([self.reg_preds[index](box_features), *logits], 1).flatten(2))
        return torch.cat(outputs, 2).transpose(1, 2)


def build_model(class_count: int, width: float = 0.5) -> nn.Module:
    """Return YOLOX. A `width` of 0.5 is YOLOX-s."""
    base_channels = max(round(64 * width / 4), 1) * 4
    model = nn.Sequential()
    model.backbone = PathAggregation(base_channels)
    model.head = DecoupledHead(base_channels, class_count)
    initialize_weights(model)
    return model


class Yolox(DetectionTask):
    """Trains with SimOTA. A pretrained backbone stays frozen for the first stage."""

    name = "yolox"
    default_config = TrainingConfig(
        epochs=450, batch=8, lr=1e-3, optimizer="adam", size=(640, 640), width=0.5
    )
    head_type = YoloxHead
    resize_mode = "top_left"
    std, channel_order = (1 / 255,), "BGR"
    augmentation: ClassVar = {"hsv_s": 0.3, "hsv_v": 0.3}

    @override
    def build_network(self) -> nn.Module:
        assert self.config.width
        return build_model(len(self.data.class_names), self.config.width)

    @override
    def load_pretrained(self, weights: Path | None) -> None:
        if weights:
            load_weights(self.networks["model"], weights, renamed={r"\.conv(\d)\.": r".cv\1."})

    @override
    def get_stages(self, has_weights: bool) -> list[Stage]:
        config = self.config
        if not has_weights:
            return [config.create_stage("training")]
        frozen_epochs = int(config.epochs * FROZEN_FRACTION + 1e-6)
        return [
            config.create_stage(
                "frozen backbone", epochs=frozen_epochs, frozen=("backbone.backbone",)
            ),
            config.create_stage(
                "all layers",
                epochs=config.epochs - frozen_epochs,
                lr=config.lr / 10,
                batch=max(config.batch // 4, 2),
            ),
        ]

    @override
    def compute_loss(self, stage: Stage, outputs: Tensor, batch: Batch) -> Tensor:
        side = stage.size_wh[0]
        boxes = xywh2xyxy(batch["bboxes"].to(outputs.device)) * side
        class_ids = batch["cls"].to(outputs.device).long().flatten()
        image_masks = [batch["batch_idx"] == index for index in range(len(outputs))]
        anchors = create_anchors(side, STRIDES).to(outputs.device)
        truths = [(boxes[mask], class_ids[mask]) for mask in image_masks]
        return compute_yolox_loss(outputs, anchors, truths)

    @override
    def split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[..., 4:].mT, outputs[..., :4].mT

    @override
    def copy_for_export(self) -> nn.Module:
        network = deepcopy(self.networks["model"]).eval()
        network.head.applies_sigmoid = True
        return network
