"""Folds BatchNorm into the static layer before it.

BatchNorm is `y * scale + shift` per channel, so the layer's parameters become `kernel * scale` and
`bias * scale + shift`. A layer with a run-time kernel is skipped.
"""

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from export.graph.editing import (
    Array,
    create_constant,
    get_optional_input,
    get_producer,
    is_constant,
    is_output,
    replace_producer,
)
from export.graph.pass_result import PassResult, RewriteNotApplicableError


def fold_batchnorms(graph: gs.Graph) -> Iterator[PassResult]:
    """Fold each BatchNormalization node, or yield the reason why it was skipped."""
    for norm in [node for node in graph.nodes if node.op == "BatchNormalization"]:
        layer = get_producer(norm.inputs[0])
        try:
            _fold_into_layer(graph, layer, norm)
        except RewriteNotApplicableError as error:
            yield PassResult("BatchNorm", norm.name, False, str(error))
        else:
            yield PassResult("BatchNorm", norm.name, True, f"folded into its {layer.op}")


def compute_scale_and_shift(norm: gs.Node) -> tuple[Array, Array]:
    """Return the per-channel scale and shift of `norm`, or raise RewriteNotApplicableError."""
    if norm.attrs.get("training_mode") or len(norm.outputs) > 1:
        raise RewriteNotApplicableError("it is in training mode; export the model after eval()")
    if not all(is_constant(tensor) for tensor in norm.inputs[1:]):
        raise RewriteNotApplicableError("its statistics are computed at run time")
    gain, offset, mean, variance = (t.values.astype(np.float64) for t in norm.inputs[1:])
    scale = gain / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return scale, offset - mean * scale


def _fold_into_layer(graph: gs.Graph, layer: gs.Node, norm: gs.Node) -> None:
    if layer.op not in ("Conv", "ConvTranspose", "Gemm"):
        raise RewriteNotApplicableError(f"it follows {layer.op or 'an input'}, which has no kernel")
    if not all(is_constant(tensor) for tensor in layer.inputs[1:] if tensor.name):
        raise RewriteNotApplicableError(f"its {layer.op}'s kernel or bias is computed at run time")
    layer_output = layer.outputs[0]
    if is_output(graph, layer_output):
        raise RewriteNotApplicableError(f"its {layer.op}'s output is also an output of the graph")
    if len(layer_output.outputs) > 1:
        raise RewriteNotApplicableError(f"its {layer.op}'s output has another consumer")
    scale, shift = compute_scale_and_shift(norm)
    kernel, bias = layer.inputs[1].values, get_optional_input(layer, 2)
    offset = 0 if bias is None else bias.values.astype(np.float64) * layer.attrs.get("beta", 1)
    # New constants, since another layer may share the old ones.
    folded = cast_weights(kernel.dtype, _scale_kernel(layer, kernel, scale), offset * scale + shift)
    layer.inputs = [layer.inputs[0], *map(create_constant, folded)]
    layer.attrs.pop("beta", None)
    replace_producer(norm.outputs[0], layer_output)
    norm.inputs.clear()


def _scale_kernel(layer: gs.Node, kernel: Array, scale: Array) -> Array:
    if layer.op == "ConvTranspose":  # the kernel is (inputs, outputs per group, ...)
        group_count = layer.attrs.get("group", 1)
        by_group = kernel.reshape(group_count, -1, kernel.shape[1], kernel[0, 0].size)
        return (by_group * scale.reshape(group_count, 1, -1, 1)).reshape(kernel.shape)
    if layer.op == "Gemm" and not layer.attrs.get("transB"):  # the kernel is (inputs, outputs)
        return kernel * scale
    return kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))


def cast_weights(dtype: np.dtype[np.floating], *arrays: Array) -> list[Array]:
    """Cast `arrays` to `dtype`. Raises RewriteNotApplicableError on overflow."""
    if max(np.abs(array).max() for array in arrays) > np.finfo(dtype).max:
        raise RewriteNotApplicableError(f"the folded weights would overflow {dtype}")
    return [array.astype(dtype) for array in arrays]
