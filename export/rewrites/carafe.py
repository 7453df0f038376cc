"""Lowers CARAFE upsampling to one depthwise Conv, one MatMul and one DepthToSpace.

Each output pixel is a softmax-weighted sum of the k x k input pixels around it. Training code
gathers those with `unfold`, often after upsampling, which exports as dozens of slices or as gathers
of s x s times the data. The exported subgraphs vary too much for pattern matching, so each
candidate is run on noise and compared with that definition.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from numpy.lib.stride_tricks import sliding_window_view

from export.graph.editing import (
    Shape,
    add_node,
    extract_subgraph,
    find_dominators,
    get_producer,
    get_run_time_inputs,
    get_single_consumer,
    get_static_shape,
    index_nodes,
    is_data_movement,
    replace_producer,
)
from export.graph.pass_result import PassResult
from export.graph.reference_runner import compute_relative_error, get_tolerance, run

_OPS_AFTER_PRODUCT = ("DepthToSpace", "ReduceSum", "Reshape", "Transpose")


@dataclass(frozen=True)
class _Candidate:
    features: gs.Variable
    weights: gs.Variable
    result: gs.Variable
    scale: int
    window: int

    @property
    def axes(self) -> Shape:
        """The axis sizes of one sample's weights: row, column, neighbor, block row and column."""
        return (*self.features.shape[2:], self.window**2, self.scale, self.scale)


def lower_carafe(graph: gs.Graph) -> Iterator[PassResult]:
    """Lower each subgraph that computes CARAFE, and yield a result for each."""
    order = index_nodes(graph)
    for product in [node for node in graph.nodes if node.op in ("Einsum", "MatMul", "Mul")]:
        for candidate in _find_candidates(graph, product, order):
            if layout := _find_weight_layout(graph, candidate):
                replace_producer(candidate.result, _add_reassembly(graph, candidate, layout))
                yield PassResult("CARAFE", product.name, True, "a depthwise Conv and a MatMul")
                break


def _find_candidates(
    graph: gs.Graph, product: gs.Node, order: Mapping[int, int]
) -> Iterator[_Candidate]:
    """Yield the features, softmax weights and results whose shapes match an upsampling."""
    if len(get_run_time_inputs(product)) != 2:
        return
    results = list(product.outputs)
    while results and (consumer := get_single_consumer(graph, results[-1], *_OPS_AFTER_PRODUCT)):
        results += consumer.outputs or [gs.Variable("")]
    for mixed, gathered in itertools.permutations(product.inputs):
        weights = [mixed, *find_dominators(mixed, is_data_movement, order)][-1]
        if get_producer(weights).op != "Softmax" or get_static_shape(weights) is None:
            continue
        dominators = find_dominators(gathered, is_data_movement, order)
        for features, result in itertools.product(dominators, results):
            in_shape, out_shape = get_static_shape(features) or (), get_static_shape(result) or ()
            if len(in_shape) == len(out_shape) == 4:
                scale = out_shape[2] // in_shape[2]
                pixel_count = out_shape[0] * out_shape[2] * out_shape[3]
                window = math.isqrt(math.prod(weights.shape) // pixel_count)
                upsampled = (*in_shape[:2], in_shape[2] * scale, in_shape[3] * scale)
                fits = window % 2 and window**2 * pixel_count == math.prod(weights.shape)
                if scale > 1 and out_shape == upsampled and fits:
                    yield _Candidate(features, weights, result, scale, window)


def _find_weight_layout(graph: gs.Graph, candidate: _Candidate) -> Shape | None:
    """Return the axis order of the weights under which `candidate` is CARAFE, if there is one."""
    rng, inputs = np.random.default_rng(0), (candidate.features, candidate.weights)
    feed = {tensor.name: rng.random(tensor.shape).astype(tensor.dtype) for tensor in inputs}
    output = run(extract_subgraph(graph, inputs, [candidate.result]), [feed])[0][0]
    padded = np.pad(feed[candidate.features.name][-1, -1].astype(np.float32), candidate.window // 2)
    patches = sliding_window_view(padded, (candidate.window,) * 2).reshape(*candidate.axes[:2], -1)
    for layout in itertools.permutations(range(5)):
        shape = [candidate.axes[axis] for axis in layout]
        stored = feed[candidate.weights.name].reshape(-1, *shape)
        weights = stored[-1].transpose(np.argsort(layout))
        expected = np.einsum("hwk,hwkij->hiwj", patches, weights).reshape(output.shape[2:])
        if compute_relative_error(output[-1, -1], expected) <= get_tolerance(candidate.result):
            return layout
    return None


def _add_reassembly(graph: gs.Graph, candidate: _Candidate, layout: Shape) -> gs.Variable:
    batch_size, channel_count, height, width = candidate.features.shape
    window, scale, cell_count = candidate.window, candidate.scale, height * width

    def add_rearrangement(tensor: gs.Variable, shape: list[int], order: list[int]) -> gs.Variable:
        reshaped = add_node(graph, "Reshape", tensor, [batch_size, *shape])
        return add_node(graph, "Transpose", reshaped, perm=order)

    one_hot = np.eye(window**2, dtype=candidate.features.dtype).reshape(-1, 1, window, window)
    kernel, pads = np.tile(one_hot, (channel_count, 1, 1, 1)), [window // 2] * 4
    patches = add_node(graph, "Conv", candidate.features, kernel, group=channel_count, pads=pads)
    patches = add_rearrangement(patches, [channel_count, window**2, cell_count], [0, 3, 1, 2])
    stored = [candidate.axes[axis] for axis in layout]
    weights = add_rearrangement(candidate.weights, stored, [0, *(np.argsort(layout) + 1).tolist()])
    weights = add_node(graph, "Reshape", weights, [batch_size, cell_count, window**2, scale**2])
    blocks = add_node(graph, "MatMul", patches, weights)
    blocks = add_node(graph, "Transpose", blocks, perm=[0, 2, 3, 1])
    depth = channel_count * scale**2
    blocks = add_node(graph, "Reshape", blocks, [batch_size, depth, height, width])
    return add_node(graph, "DepthToSpace", blocks, blocksize=scale, mode="CRD")
