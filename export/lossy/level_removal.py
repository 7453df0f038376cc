"""Detection-level removal: drops the coarsest level of a detector's head."""

from dataclasses import replace

import msgspec

from export.graph.editing import get_producer, infer_shapes
from export.model.prepare_model import PreparedModel


def remove_coarsest_level(model: PreparedModel) -> PreparedModel:
    """Return `model` without its largest-stride level and the layers that only it uses."""
    graph, levels = model.graph.copy(), model.head.levels
    for output in graph.outputs:
        del get_producer(output).inputs[-1]
        output.shape = None
    head = msgspec.structs.replace(model.head, levels=levels[:-1])
    return replace(model, graph=infer_shapes(graph), head=head)
