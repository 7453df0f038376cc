"""Static kernel averaging: replaces a dynamic convolution by one with its mean kernel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from calib.datasets import Sample
from calib.evaluation.predictions import generate_network_inputs
from edge.backends.onnxruntime import open_session
from edge.bundle.manifest import IMAGES
from export.graph.editing import (
    Array,
    create_constant,
    extract_subgraph,
    get_producer,
    get_run_time_inputs,
    get_single_consumer,
    get_weights,
    infer_shapes,
    is_constant,
    is_static_conv,
)
from export.model.prepare_model import PreparedModel
from export.rewrites.dynamic_conv import has_run_time_kernel

MAX_MEASURED_IMAGES = 200

type TensorMeans = dict[str, Array]  # by tensor name


def compute_mean_attention(model: PreparedModel, samples: Sequence[Sample]) -> list[TensorMeans]:
    """Return, for each dynamic layer, the means of its attention tensors over `samples`."""
    graph, layers = model.graph, dict[str, list[gs.Variable]]()
    for conv in (node for node in graph.nodes if node.op == "Conv"):
        is_mixed = has_run_time_kernel(conv)
        if (
            attention := get_run_time_inputs(conv)[1:]
            if is_mixed
            else _find_expert_weight(graph, conv)
        ):
            layers.setdefault(conv.inputs[0].name, []).extend(attention)
    if not (tensors := {tensor.name: tensor for layer in layers.values() for tensor in layer}):
        return []
    session = open_session(
        extract_subgraph(graph, graph.inputs, [*tensors.values()]).SerializeToString()
    )
    samples, totals = (
        samples[:MAX_MEASURED_IMAGES],
        dict.fromkeys(tensors, np.zeros((), np.float32)),
    )
    for images in generate_network_inputs(samples, model.preprocess, "measuring attention"):
        for name, value in zip(tensors, session.run(None, {IMAGES: images}), strict=True):
            totals[name] = totals[name] + value / len(samples)
    return [{tensor.name: totals[tensor.name] for tensor in layer} for layer in layers.values()]


def freeze_attention(model: PreparedModel, means: TensorMeans) -> PreparedModel:
    """Replace the tensors in `means` by constants, and fold them into the convolutions."""
    graph = model.graph.copy()
    for name, tensor in graph.tensors().items():
        if name in means:
            tensor.inputs.clear()
            tensor.to_constant(means[name])
    for node in graph.toposort().nodes:
        if node.op in ("Mul", "Add"):
            _fold_into_conv(graph, node)
    return replace(model, graph=infer_shapes(graph))


def _find_expert_weight(graph: gs.Graph, conv: gs.Node) -> list[gs.Variable]:
    """Return the run-time scalar that weights `conv`, if `conv` is a static expert."""
    multiply = get_single_consumer(graph, conv.outputs[0], "Mul")
    others = (
        [t for t in get_run_time_inputs(multiply) if t is not conv.outputs[0]] if multiply else []
    )
    return [tensor for tensor in others if np.prod(tensor.shape) == 1]


def _fold_into_conv(graph: gs.Graph, node: gs.Node) -> None:
    """Fold a scalar factor, a channel bias or a parallel Conv into the Conv that feeds `node`."""
    conv, other = get_producer(node.inputs[0]), node.inputs[1]
    if not _is_foldable_conv(graph, conv):
        return
    kernel, bias = get_weights(conv)
    if is_constant(other) and node.op == "Mul" and other.values.size == 1:
        kernel, bias = kernel * other.values.item(), bias * other.values.item()
    elif is_constant(other) and node.op == "Add" and other.shape[-3:] == (len(bias), 1, 1):
        bias = bias + other.values.ravel()
    elif node.op == "Add" and _is_foldable_conv(graph, other_conv := get_producer(other)):
        if (other_conv.inputs[0].name, other_conv.attrs) != (conv.inputs[0].name, conv.attrs):
            return
        if other_conv.inputs[1].shape != kernel.shape:
            return
        kernel, bias = kernel + get_weights(other_conv)[0], bias + get_weights(other_conv)[1]
    else:
        return
    conv.inputs = [
        conv.inputs[0],
        create_constant(kernel, np.float32),
        create_constant(bias, np.float32),
    ]
    conv.outputs, node.outputs = list(node.outputs), []
    node.inputs.clear()


def _is_foldable_conv(graph: gs.Graph, node: gs.Node) -> bool:
    """Return whether `node` is a static Conv whose only consumer is a Mul or an Add."""
    return (
        is_static_conv(node)
        and get_single_consumer(graph, node.outputs[0], "Mul", "Add") is not None
    )
