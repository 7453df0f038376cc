"""Changes the batch size of a graph whose constants were traced at another batch size."""

import numpy as np
import onnx_graphsurgeon as gs

from export.graph.editing import (
    create_constant,
    get_optional_input,
    get_run_time_inputs,
    get_static_shape,
    is_constant,
)

_BROADCASTING_OPS = {"Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Where"}
_MAX_SLICE_END = np.iinfo(np.int64).max


def change_batch_size(graph: gs.Graph, old_size: int, new_size: int) -> None:
    """Change the batch size in place. The caller must verify that the batch is always axis 0.

    Nodes that other rewrites have just added have no shapes, and need no change.
    """
    for node in graph.cleanup().nodes:
        shape = get_static_shape(node.outputs[0])
        if (
            not shape
            or not get_run_time_inputs(node)
            or any(t.shape is None for t in node.inputs[:1])
        ):
            continue
        if node.op == "Reshape":
            node.inputs[1] = create_constant([-1, *shape[1:]])
            node.attrs.pop("allowzero", None)
        elif node.op == "Expand" and len(node.inputs[0].shape) == len(shape):
            node.inputs[1] = create_constant([1, *shape[1:]])
        elif node.op == "Resize" and get_optional_input(node, 3) is not None:
            sizes = [shape[0] * new_size // old_size, *shape[1:]]
            node.inputs[3] = create_constant(
                [sizes[axis] for axis in node.attrs.get("axes", range(len(shape)))]
            )
        elif node.op == "Slice" and node.inputs[0].shape[0] == shape[0]:
            _extend_batch_slice(node)
        elif node.op in _BROADCASTING_OPS or (node.op == "Concat" and node.attrs["axis"] != 0):
            row_count = shape[0] * new_size // old_size if node.op == "Concat" else 1
            node.inputs = [_resize_batch_axis(t, len(shape), row_count) for t in node.inputs]
    for tensor in (*graph.inputs, *graph.outputs):
        if tensor.shape and isinstance(tensor.shape[0], int):
            tensor.shape = [tensor.shape[0] * new_size // old_size, *tensor.shape[1:]]


def _extend_batch_slice(node: gs.Node) -> None:
    ends, axes = node.inputs[2], get_optional_input(node, 3)
    if is_constant(ends) and (axes is None or is_constant(axes)):
        sliced_axes = np.arange(len(ends.values)) if axes is None else axes.values
        limit = min(_MAX_SLICE_END, np.iinfo(ends.values.dtype).max)
        node.inputs[2] = create_constant(
            np.where(sliced_axes == 0, limit, ends.values), ends.values.dtype
        )


def _resize_batch_axis(tensor: gs.Tensor, rank: int, row_count: int) -> gs.Tensor:
    """Repeat a constant that is equal for all samples, such as an anchor grid, to `row_count`."""
    if not is_constant(tensor) or len(tensor.shape) != rank or tensor.shape[0] == row_count:
        return tensor
    first = tensor.values[:1]
    return (
        create_constant(first.repeat(row_count, axis=0))
        if (tensor.values == first).all()
        else tensor
    )
