"""Keeps ResNeSt's split attention in four dimensions.

timm views the channels as radix x channels and sums over the radix. That 5-D view costs TensorRT
two layout conversions, whereas a sum of channel slices fuses with its neighbors.
"""

from collections.abc import Iterator
from functools import partial, reduce

import onnx_graphsurgeon as gs

from export.graph.editing import (
    add_node,
    get_optional_input,
    get_producer,
    get_static_shape,
    is_constant,
    replace_producer,
)
from export.graph.pass_result import PassResult

MAX_RADIX = 4


def flatten_split_attention(graph: gs.Graph) -> Iterator[PassResult]:
    """Replace each sum over the radix axis with a sum of channel slices, and yield its result."""
    for reduction in [node for node in graph.nodes if _is_radix_sum(node)]:
        _, radix, channel_count, *_ = reduction.inputs[0].shape
        terms = get_producer(reduction.inputs[0])
        if (features := _get_view_source(reduction.inputs[0])) is None and terms.op == "Mul":
            left, right = terms.inputs
            features = _add_weighted(graph, left, right) or _add_weighted(graph, right, left)
        if features is not None:
            splits = [
                add_node(graph, "Slice", features, [start], [start + channel_count], [1])
                for start in range(0, radix * channel_count, channel_count)
            ]
            replace_producer(reduction.outputs[0], reduce(partial(add_node, graph, "Add"), splits))
            detail = f"a sum of {radix} channel slices"
            yield PassResult("split attention", reduction.name, True, detail)


def _is_radix_sum(node: gs.Node) -> bool:
    if node.op != "ReduceSum" or node.attrs.get("keepdims", 1):
        return False
    shape, operand = get_static_shape(node.inputs[0]) or (), get_optional_input(node, 1)
    axes = (
        operand.values
        if operand is not None and is_constant(operand)
        else node.attrs.get("axes", ())
    )
    return len(shape) == 5 and 1 < shape[1] <= MAX_RADIX and list(axes) in ([1], [-4])


def _get_view_source(view: gs.Tensor) -> gs.Variable | None:
    """Return the 4-D feature map of which `view` is a 5-D reshape, if there is one."""
    reshape, shape = get_producer(view), get_static_shape(view) or ()
    if reshape.op != "Reshape" or len(shape) != 5:
        return None
    flat = (shape[0], shape[1] * shape[2], *shape[3:])
    return reshape.inputs[0] if get_static_shape(reshape.inputs[0]) == flat else None


def _add_weighted(graph: gs.Graph, view: gs.Tensor, attention: gs.Tensor) -> gs.Variable | None:
    features = _get_view_source(view)
    if features is None or get_static_shape(attention) != (*view.shape[:3], 1, 1):
        return None
    weights = add_node(graph, "Reshape", attention, [*features.shape[:2], 1, 1])
    return add_node(graph, "Mul", features, weights)
