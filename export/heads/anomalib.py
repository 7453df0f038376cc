"""Converts an ONNX file that anomalib exported to the signature of flawgate's anomaly models."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from edge.core.errors import InputError
from export.graph.editing import (
    add_node,
    generate_name,
    get_producer,
    infer_shapes,
    redirect_inputs,
    to_model,
    traverse_upstream,
)
from export.graph.input_shapes import find_run_error, resolve_input_shapes
from export.heads.anomaly import ANOMALY_MAP
from export.rewrites.constants import fold_constants

_POOLING_STRIDES = (4, 2, 1)  # its map is upsampled to the input's size, which adds no detail


def convert_anomalib_export(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model with only the raw anomaly map as output, or `model` if it is not anomalib's.

    The resize is left to the host, which antialiases as anomalib's training does and its export
    does not. Raises InputError if the model has no map, or one that omits part of the frame.
    """
    output_names = {output.name for output in model.graph.output}
    if "pred_score" not in output_names:
        return model
    if ANOMALY_MAP not in output_names:
        raise InputError(f"has no {ANOMALY_MAP} output; train a model that locates anomalies")
    shapes = resolve_input_shapes(model)
    if cause := find_run_error(model, shapes):
        raise InputError(f"ONNX Runtime cannot run it ({cause}); export it with an input_size")
    graph = fold_constants(model, shapes, freeze=True)
    distances = _skip_normalization(graph.tensors()[ANOMALY_MAP])
    height, width = _remove_resize(graph)
    if tuple(distances.shape[-2:]) != (height, width):
        raise InputError(
            f"its {ANOMALY_MAP} is not {width}x{height} like its resized input, so a defect at the "
            "border could pass; train it without a center crop"
        )
    graph.tensors()[ANOMALY_MAP].name = generate_name(ANOMALY_MAP)
    window = [next(s for s in _POOLING_STRIDES if not height % s and not width % s)] * 2
    planes = add_node(graph, "Reshape", distances, [1, 1, height, width])
    output = add_node(graph, "MaxPool", planes, kernel_shape=window, strides=window)
    output.name, output.dtype, graph.outputs = ANOMALY_MAP, np.float32, [output]
    return to_model(infer_shapes(graph))


def _skip_normalization(output: gs.Variable) -> gs.Variable:
    """Return the x of `clip((x - threshold) / range + 0.5, 0, 1)`, whose clipping loses order."""
    selection_ops = ("Clip", "Identity", "Max", "Min", "Where")
    for tensor in traverse_upstream([output], lambda node: node.op in selection_ops)[1]:
        for op in ("Add", "Div", "Sub"):
            if get_producer(tensor).op != op:
                break
            tensor = get_producer(tensor).inputs[0]
        else:
            return tensor
    return output


def _remove_resize(graph: gs.Graph) -> tuple[int, int]:
    """Make the graph's input the output of its leading Resize, and return its height and width."""
    (source,) = graph.inputs
    resized = source
    while [node.op for node in resized.outputs] in (["Reshape"], ["Resize"]):
        resized = resized.outputs[0].outputs[0]
    source.shape = resized.shape
    redirect_inputs(resized, source, resized.outputs)
    return source.shape[2], source.shape[3]
