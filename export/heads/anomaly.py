"""Matches anomaly models, whose output is a map of distances from the good training parts."""

import numpy as np
import onnx_graphsurgeon as gs

from edge.core.array_types import Floats
from edge.heads import AnomalyHead, Head
from edge.heads.base import Level
from export.graph.editing import is_static_conv, traverse_upstream
from export.graph.precision import pin_to_fp32
from export.heads.head_match import HeadMatch, InputConvention

ANOMALY_MAP = "anomaly_map"  # by shape alone, the output could be a segmentation model's
_CONVENTION = InputConvention("stretch", antialias=True)


def match_anomaly(graph: gs.Graph) -> HeadMatch | None:
    """Return the match if the output is a one-channel `anomaly_map` on a grid over the input."""
    (output,), (height, width) = graph.outputs, graph.inputs[0].shape[2:]
    if output.name != ANOMALY_MAP or len(output.shape) != 4 or output.shape[1] != 1:
        return None
    rows, columns = output.shape[2:]
    stride = height // rows
    if (rows * stride, columns * stride) != (height, width):
        return None
    head = AnomalyHead((Level(columns, rows, stride),))
    return HeadMatch(head, 1, [[output.name]], [], _parse_map, _CONVENTION)


def pin_distances_to_fp32(graph: gs.Graph) -> None:
    """Keep every node after the backbone in FP32.

    A squared distance is a small difference of large terms, so FP16 or INT8 would round it away.
    The backbone ends at the last Convs that mix both channels and positions, and their activations.
    """
    spatial = [n for n in graph.nodes if is_static_conv(n) and _is_spatial(n.inputs[1].shape)]
    outputs = [node.outputs[0] for node in spatial]
    backbone_ids = {id(node) for node in traverse_upstream(outputs, lambda _: True)[0]}
    for node in graph.nodes:
        producer_ids = {id(source) for tensor in node.inputs for source in tensor.inputs}
        if node.op in ("Add", "Relu") and producer_ids <= backbone_ids:
            backbone_ids.add(id(node))
        elif id(node) not in backbone_ids:
            pin_to_fp32(node)


def _is_spatial(kernel_shape: tuple[int, ...]) -> bool:
    return kernel_shape[1] > 1 and max(kernel_shape[2:]) > 1


def _parse_map(head: Head, output: Floats) -> tuple[Floats, Floats]:
    return head.compute_scores(output.reshape(1, -1)), np.empty((0, 4), np.float32)
