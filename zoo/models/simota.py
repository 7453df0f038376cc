"""YOLOX's loss, and SimOTA, which assigns anchor points to ground-truth boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from ultralytics.utils.metrics import bbox_iou, box_iou

CENTER_RADIUS = 2.5  # in strides
CANDIDATE_IOUS = 10
IOU_COST = 3.0
BOX_WEIGHT = 5.0
_OFF_CENTER_COST, _EXCLUDED_COST = 1e4, 1e6


def create_anchors(side_px: int, strides: Sequence[int]) -> Tensor:
    """Return the (column, row, stride) of each anchor point, in the head's output order."""
    return torch.cat(
        [
            torch.cartesian_prod(steps, steps, torch.tensor([float(stride)]))[:, [1, 0, 2]]
            for stride in strides
            for steps in [torch.arange(float(side_px // stride))]
        ]
    )


def decode_boxes(raw_boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return xyxy boxes in pixels. A differentiable equivalent of `YoloxHead.decode_boxes`."""
    center, half = anchors[:, :2] + raw_boxes[..., :2], raw_boxes[..., 2:].clamp(max=20).exp() / 2
    return torch.cat([center - half, center + half], -1) * anchors[:, 2:]


def assign_anchors(
    boxes: Tensor, logits: Tensor, anchors: Tensor, true_boxes: Tensor, class_ids: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return one image's positive anchor indices, and the label index and IoU of each.

    A label takes its k lowest-cost anchors, where k is the sum of its best IoUs. An anchor that two
    labels take goes to the label with the lower cost.
    """
    centers = (anchors[:, :2] + 0.5) * anchors[:, 2:]
    low, high = true_boxes[:, None, :2], true_boxes[:, None, 2:]
    is_inside = ((centers > low) & (centers < high)).all(-1)
    is_central = ((centers - (low + high) / 2).abs() < CENTER_RADIUS * anchors[:, 2:]).all(-1)
    is_near = is_inside | is_central
    ious = box_iou(true_boxes, boxes) * is_near
    scores = (logits[:, 1:].sigmoid() * logits[:, :1].sigmoid()).sqrt().clamp(1e-6, 1 - 1e-6)
    # Binary cross-entropy against all-zero targets, corrected for the label's class.
    class_cost = -torch.log1p(-scores).sum(1) - scores[:, class_ids].logit().T
    cost = class_cost - IOU_COST * (ious + 1e-8).log()
    cost += _OFF_CENTER_COST * ~(is_inside & is_central) + _EXCLUDED_COST * ~is_near
    counts = ious.topk(CANDIDATE_IOUS).values.sum(1, keepdim=True).floor().clamp(min=1)
    cheapest = cost.topk(CANDIDATE_IOUS, largest=False).indices
    is_within_k = torch.arange(CANDIDATE_IOUS, device=cost.device) < counts
    is_taken = torch.zeros_like(is_near).scatter(1, cheapest, is_within_k)
    (positives,) = is_taken.any(0).nonzero(as_tuple=True)
    labels = cost.masked_fill(~is_taken, torch.inf)[:, positives].argmin(0)
    return positives, labels, ious[labels, positives]


def compute_yolox_loss(
    outputs: Tensor, anchors: Tensor, truths: Sequence[tuple[Tensor, Tensor]]
) -> Tensor:
    """Return the loss per positive anchor. `truths` has each image's pixel boxes and classes."""
    boxes, logits = decode_boxes(outputs[..., :4], anchors), outputs[..., 4:]
    true_boxes, targets = torch.zeros_like(boxes), torch.zeros_like(logits)
    for index, (image_boxes, class_ids) in enumerate(truths):
        if len(class_ids):
            predicted = boxes[index].detach(), logits[index].detach()
            positives, labels, ious = assign_anchors(*predicted, anchors, image_boxes, class_ids)
            true_boxes[index, positives] = image_boxes[labels]
            targets[index, positives, 0] = 1
            targets[index, positives, 1 + class_ids[labels]] = ious
    is_positive = targets[..., 0] > 0
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    ious = bbox_iou(boxes[is_positive], true_boxes[is_positive], xywh=False)
    total = (
        BOX_WEIGHT * (1 - ious**2).sum() + losses[..., 0].sum() + losses[is_positive][:, 1:].sum()
    )
    return total / is_positive.sum().clamp(min=1)
