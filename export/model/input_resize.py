"""Resizes a graph's input to a camera's aspect ratio, so that no padding is computed.

This is lossy, since global pooling and attention see fewer cells. The accuracy gate checks it.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from edge.core.errors import InputError
from export.graph.editing import (
    Shape,
    create_constant,
    extract_subgraph,
    get_optional_input,
    get_run_time_inputs,
    infer_shapes,
)


def compute_input_size(
    trained_wh: tuple[int, int], camera_wh: tuple[int, int], stride: int
) -> tuple[int, int]:
    """Return the smallest multiple of `stride` that fits a frame at the trained input's scale."""
    scale = min(trained / side for trained, side in zip(trained_wh, camera_wh, strict=True))
    width, height = (stride * math.ceil(max(round(side * scale), 1) / stride) for side in camera_wh)
    return width, height


def resize_input(graph: gs.Graph, size_wh: tuple[int, int]) -> gs.Graph:
    """Propagate `size_wh` through `graph`. Raises InputError if a node requires the old size."""
    old_shapes = {name: tuple(tensor.shape or ()) for name, tensor in graph.tensors().items()}
    (images,) = graph.inputs
    old_hw, new_hw = old_shapes[images.name][1:3], size_wh[::-1]
    images.shape = (images.shape[0], *new_hw, images.shape[3])
    for node in graph.nodes:
        source, result = node.inputs[0], node.outputs[0]
        if all(tuple(t.shape) == old_shapes[t.name] for t in get_run_time_inputs(node)):
            continue
        if node.op == "Reshape":
            old_source, old_result = old_shapes[source.name], old_shapes[result.name]
            shape = _resize_target_shape(old_source, old_result, source.shape, old_hw, new_hw)
            node.inputs[1] = create_constant(shape)
        elif node.op == "Resize" and get_optional_input(node, 3) is not None:
            sizes = np.array(old_shapes[result.name]) * source.shape // old_shapes[source.name]
            node.inputs[3] = create_constant(sizes[node.attrs.get("axes", slice(None))])
        _infer_output_shapes(graph, node)
    return infer_shapes(graph)


def _infer_output_shapes(graph: gs.Graph, node: gs.Node) -> None:
    for output in node.outputs:
        output.shape = None
    inputs = list({tensor.name: tensor for tensor in get_run_time_inputs(node)}.values())
    try:
        subgraph = extract_subgraph(graph, inputs, node.outputs)
        inferred = onnx.shape_inference.infer_shapes(subgraph, strict_mode=True).graph.output
    except onnx.shape_inference.InferenceError as error:
        raise InputError(
            f"its node {node.name} works only at the exported size; export the model at the "
            "camera's aspect ratio, or omit --camera"
        ) from error
    for output, info in zip(node.outputs, inferred, strict=True):
        output.shape = tuple(dim.dim_value for dim in info.type.tensor_type.shape.dim)


def _resize_target_shape(
    source: Shape, result: Shape, new_source: Shape, old_hw: Shape, new_hw: Shape
) -> Shape:
    new_result: list[int] = []
    for inputs, outputs in _pair_axis_groups(source, result):
        sizes, count = list(result[outputs]), math.prod(new_source[inputs])
        for axis in range(len(sizes) - 1):  # a flat axis may unflatten to rows and columns
            rows, columns = sizes[axis : axis + 2]
            if count != math.prod(sizes) and rows > 1 and rows * old_hw[1] == columns * old_hw[0]:
                sizes[axis] = rows * new_hw[0] // old_hw[0]
                sizes[axis + 1] = columns * new_hw[1] // old_hw[1]
        if count != math.prod(sizes):  # otherwise, one axis splits into small blocks
            longest = int(np.argmax(sizes))
            sizes[longest] = sizes[longest] * count // math.prod(sizes)
        new_result += sizes
    return tuple(new_result)


def _pair_axis_groups(source: Shape, result: Shape) -> Iterator[tuple[slice, slice]]:
    """Yield the shortest axis ranges that contain the same elements before and after a reshape."""
    ends = [
        {math.prod(shape[:end]): end for end in range(len(shape) + 1)} for shape in (source, result)
    ]
    start = (0, 0)
    for element_count in sorted(ends[0].keys() & ends[1].keys()):
        end = (ends[0][element_count], ends[1][element_count])
        yield slice(start[0], end[0]), slice(start[1], end[1])
        start = end
