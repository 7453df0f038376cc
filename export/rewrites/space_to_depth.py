"""Folds Focus and space-to-depth into the Conv that follows.

A k x k kernel on s x s blocks that were moved into channels is one sk x sk kernel with stride s.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from export.graph.editing import (
    Array,
    add_node,
    extract_subgraph,
    find_dominators,
    get_static_shape,
    index_nodes,
    is_constant,
    is_data_movement,
    replace_producer,
)
from export.graph.pass_result import PassResult
from export.graph.reference_runner import run_single_input_model


def fold_space_to_depth(graph: gs.Graph) -> Iterator[PassResult]:
    """Fold each space-to-depth subgraph into its Conv, or yield the reason why it was skipped."""
    order = index_nodes(graph)
    for conv in [node for node in graph.nodes if node.op == "Conv"]:
        stacked = conv.inputs[0]
        for image in find_dominators(stacked, is_data_movement, order):
            if not (block := _get_block_size(image, stacked)):
                continue
            if (indices := _find_channel_indices(graph, image, stacked, block)) is not None:
                yield _fold_into_conv(graph, conv, image, block, indices)
                break


def _get_block_size(image: gs.Variable, stacked: gs.Variable) -> int | None:
    before, after = get_static_shape(image), get_static_shape(stacked)
    if before is None or after is None or {len(before), len(after)} != {4}:
        return None
    block = before[2] // after[2]
    unstacked = (after[0], after[1] / max(block, 1) ** 2, after[2] * block, after[3] * block)
    return block if block > 1 and before == unstacked else None


def _find_channel_indices(
    graph: gs.Graph, image: gs.Variable, stacked: gs.Variable, block: int
) -> Array | None:
    """Return the index in `stacked` of each (channel, row, column) of a block of `image`."""
    noise = np.random.default_rng(0).random(image.shape).astype(image.dtype).astype(np.float64)
    output = run_single_input_model(extract_subgraph(graph, [image], [stacked]), [noise])[0]
    index_by_content = {output[:, index].tobytes(): index for index in range(output.shape[1])}
    channel_indices = [
        index_by_content.get(noise[:, channel, row::block, column::block].tobytes())
        for channel, row, column in np.ndindex(image.shape[1], block, block)
    ]
    return None if None in channel_indices else np.array(channel_indices)


def _fold_into_conv(
    graph: gs.Graph, conv: gs.Node, image: gs.Variable, block: int, channel_indices: Array
) -> PassResult:
    attributes = conv.attrs
    is_plain = (
        is_constant(conv.inputs[1])
        and math.prod([attributes.get("group", 1), *attributes.get("dilations", ())]) == 1
        and attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    )
    if not is_plain:
        reason = "its Conv is grouped, dilated, padded automatically or dynamic"
        return PassResult("space-to-depth", conv.name, False, reason)
    output_count, _, height, width = conv.inputs[1].shape
    kernel = (
        conv.inputs[1]
        .values[:, channel_indices]
        .reshape(output_count, -1, block, block, height, width)
        .transpose(0, 1, 4, 2, 5, 3)
        .reshape(output_count, -1, height * block, width * block)
    )
    strides = [block * stride for stride in attributes.get("strides", (1, 1))]
    pads = [block * pad for pad in attributes.get("pads", (0, 0, 0, 0))]
    folded = add_node(graph, "Conv", image, kernel, *conv.inputs[2:], strides=strides, pads=pads)
    replace_producer(conv.outputs[0], folded)
    return PassResult("space-to-depth", conv.name, True, "folded into its Conv")
