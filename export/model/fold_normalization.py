"""Folds input normalization into a graph, so that its input is the camera's uint8 image."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from edge.bundle.manifest import IMAGES
from export.graph.editing import (
    Array,
    add_node,
    create_constant,
    generate_name,
    get_weights,
    is_plain_conv,
    redirect_inputs,
)
from export.graph.pass_result import PassResult


@dataclass(frozen=True)
class Normalization:
    """The training input, `(pixel - mean) / std`, per channel in the model's channel order."""

    mean: Array
    std: Array
    is_rgb: bool

    def apply(self, images: Array) -> Array:
        """Convert a batch of BGR or gray uint8 NHWC images to the source model's NCHW input."""
        ordered = images[..., ::-1] if self.is_rgb else images
        return ((ordered - self.mean) / self.std).transpose(0, 3, 1, 2)


def fold_input_normalization(
    graph: gs.Graph, normalization: Normalization, channel_count: int
) -> PassResult:
    """Fold scaling, channel order and gray input (`channel_count` 1) into the first kernels."""
    (source,) = graph.inputs
    batch_size, trained_channel_count, height, width = source.shape
    consumers = list(source.outputs)
    source.name = generate_name("input")
    graph.inputs = [gs.Variable(IMAGES, np.uint8, (batch_size, height, width, channel_count))]
    # TensorRT accepts uint8 only as the input of a Cast.
    floats = add_node(graph, "Cast", graph.inputs[0], to=np.float32)
    planes = add_node(graph, "Transpose", floats, perm=[0, 3, 1, 2])
    swaps_channels = normalization.is_rgb and channel_count == 3
    mean, gain = (
        np.broadcast_to(values, trained_channel_count).reshape(-1, 1, 1).astype(np.float32)
        for values in (normalization.mean, 1 / normalization.std)
    )
    if not all(is_plain_conv(node) for node in consumers):
        planes = add_node(graph, "Gather", planes, [2, 1, 0], axis=1) if swaps_channels else planes
        centered = add_node(graph, "Sub", planes, mean)
        redirect_inputs(source, add_node(graph, "Mul", centered, gain), consumers)
        return PassResult("input", IMAGES, False, "scaled by nodes: a consumer is not a plain Conv")

    order = slice(None, None, -1 if swaps_channels else 1)
    mean, gain = mean[order], gain[order]
    # Zero padding applies after mean subtraction, so the mean cannot be folded into a padded Conv.
    keeps_mean = mean.any() and any(_has_padding(conv) for conv in consumers)
    if keeps_mean:
        mean = mean[:1] if (mean == mean[0]).all() else mean
        planes, channel_count = add_node(graph, "Sub", planes, mean), max(channel_count, len(mean))
    for conv in consumers:
        kernel, bias = get_weights(conv)
        kernel = kernel[:, order] * gain
        bias = bias if keeps_mean else bias - (kernel * mean).sum(axis=(1, 2, 3))
        kernel = kernel.sum(axis=1, keepdims=True) if channel_count == 1 else kernel
        conv.inputs = [planes, create_constant(kernel), create_constant(bias)]
    detail = "uint8, with its scaling folded into the first kernel"
    return PassResult("input", IMAGES, True, detail + (", but not the mean" if keeps_mean else ""))


def _has_padding(conv: gs.Node) -> bool:
    return any(conv.attrs.get("pads", ())) or conv.attrs.get("auto_pad", "").startswith("SAME")
