"""Folds every tensor that is independent of the input values, to expose the patterns."""

from collections.abc import Mapping

import onnx
import onnx_graphsurgeon as gs

from export.graph.editing import (
    Shape,
    get_run_time_inputs,
    is_constant,
    is_output,
    select_outputs,
    to_graph,
    to_model,
)
from export.graph.reference_runner import create_sample_feed, get_inputs, run

_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "QuantizeLinear", "DequantizeLinear")
_SHAPED_BY_VALUES = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"}
# The output shape of these ops depends on the values of an input other than the first.
_SHAPED_BY_INPUTS = {"Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"}


def fold_constants(model: onnx.ModelProto, shapes: Mapping[str, Shape], freeze: bool) -> gs.Graph:
    """Fold by running one sample of `shapes`. `freeze` also fixes those shapes and folds them."""
    graph = gs.import_onnx(model.__deepcopy__())
    graph.toposort()
    folded = _find_foldable_tensors(graph, freeze)
    if freeze:
        for tensor in graph.tensors().values():
            if not is_constant(tensor) and not is_output(graph, tensor):
                tensor.shape = shapes.get(tensor.name)
    if folded:
        probe = select_outputs(to_model(graph), (tensor.name for tensor in folded))
        feed = create_sample_feed(model, shapes, seed=0)
        values = run(probe, [{info.name: feed[info.name] for info in get_inputs(probe)}])[0]
        for tensor, value in zip(folded, values, strict=True):
            tensor.inputs.clear()
            tensor.to_constant(value)
    return to_graph(to_model(graph))


def _find_foldable_tensors(graph: gs.Graph, shapes_fixed: bool) -> list[gs.Variable]:
    """Return the constant-valued tensors that a remaining node consumes."""
    graph.cleanup()
    known: dict[int, gs.Variable] = {}
    data_dependent: set[int] = set()  # IDs of tensors whose shape may depend on input values
    for node in graph.nodes:
        inputs = [tensor for tensor in get_run_time_inputs(node) if id(tensor) not in known]
        has_data_dependent_shape = any(id(tensor) in data_dependent for tensor in inputs)
        has_subgraph = any(isinstance(value, gs.Graph) for value in node.attrs.values())
        is_fixed_shape = (
            node.op in ("Shape", "Size") and shapes_fixed and not has_data_dependent_shape
        )
        must_keep = node.op.startswith(_NEVER_FOLDED) or any(
            is_output(graph, t) for t in node.outputs
        )
        if (not inputs or is_fixed_shape) and not has_subgraph and not must_keep:
            known |= {id(tensor): tensor for tensor in node.outputs}
        elif (
            has_data_dependent_shape
            or node.op in _SHAPED_BY_VALUES | {"ConstantOfShape", "Range"}
            or (node.op in _SHAPED_BY_INPUTS and any(t is not node.inputs[0] for t in inputs))
        ):
            data_dependent |= {id(tensor) for tensor in node.outputs}
    return [
        tensor
        for tensor in known.values()
        if not tensor.outputs or any(id(node.outputs[0]) not in known for node in tensor.outputs)
    ]
