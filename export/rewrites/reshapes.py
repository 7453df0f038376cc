"""Simplifies the reshapes that exporters emit, so that no pattern needs to match through them."""

import math

import onnx_graphsurgeon as gs

from export.graph.editing import (
    add_node,
    get_producer,
    get_static_shape,
    infer_shapes,
    is_output,
    redirect_inputs,
    replace_producer,
)

_RESHAPE_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def eliminate_noop_nodes(graph: gs.Graph) -> gs.Graph:
    """Merge each chain of reshapes into one, and remove no-op Reshape, Cast and Identity nodes."""
    for node in list(graph.nodes):
        is_reshape = node.op in _RESHAPE_OPS or _is_condconv_transpose(node)
        if not is_reshape and node.op not in ("Identity", "Cast"):
            continue
        source, result = node.inputs[0], node.outputs[0]
        shape = get_static_shape(result)
        if is_reshape:
            if shape is None or not math.prod(shape):
                continue
            while get_producer(source).op == "Reshape":
                source = get_producer(source).inputs[0]
        is_noop = node.op == "Identity" or (
            source.dtype == result.dtype if node.op == "Cast" else get_static_shape(source) == shape
        )
        if is_noop and result.outputs and not is_output(graph, result):
            redirect_inputs(result, source, result.outputs)
        elif is_reshape and shape:
            replace_producer(result, add_node(graph, "Reshape", source, shape))
    return infer_shapes(graph)


def _is_condconv_transpose(node: gs.Node) -> bool:
    """Match timm's CondConv swap of a Conv's first two axes, a reshape since the first is 1."""
    return (
        node.op == "Transpose"
        and get_producer(node.inputs[0]).op == "Conv"
        and list(node.attrs.get("perm", ())) == [1, 0, 2, 3]
        and (get_static_shape(node.inputs[0]) or (0,))[0] == 1
    )
