"""Channel removal from a graph, and the least-squares refit of the remaining channels."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from export.graph.editing import create_constant, infer_shapes, is_plain_conv, to_graph, to_model
from export.lossy.channel_flow import ChannelFlow
from export.lossy.refit import PatchStatistics, rank_channels
from export.model import prepare_model
from export.model.source import MetadataOverrides
from tests.support.commands import DEMO_MODEL
from tests.support.graphs import GraphBuilder, assert_equivalent, compute_outputs

CHANNELS = 8


def split_in_halves(b, x):
    b.Split(x, [CHANNELS // 2] * 2, axis=1)
    b.nodes[-1].output.append(f"{b.nodes[-1].name}.second")
    return b.nodes[-1].output


# Every block keeps the channel count. Only the channel-preserving ones can be pruned.
CHANNEL_PRESERVING = {
    "silu": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "residual": lambda b, x: b.Add(x, b.add_conv(x, CHANNELS, CHANNELS)),
    "depthwise": lambda b, x: b.Conv(
        x, b.create_weights(CHANNELS, 1, 3, 3), group=CHANNELS, pads=[1] * 4
    ),
    "pool": lambda b, x: b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "scale": lambda b, x: b.Mul(
        b.create_weights(CHANNELS, 1, 1), b.Add(x, b.create_weights(1, CHANNELS, 1, 1))
    ),
    "squeeze": lambda b, x: b.Mul(x, b.add_conv(b.GlobalAveragePool(x), CHANNELS, CHANNELS, 1)),
    "spatial gate": lambda b, x: b.Mul(x, b.add_conv(x, CHANNELS, 1)),
    "swap by split": lambda b, x: b.Concat(*split_in_halves(b, x)[::-1], axis=1),
    "swap by slice": lambda b, x: b.Concat(
        b.Slice(x, [-3], [99], [1], [1]), b.Slice(x, [0], [-3], [-3]), axis=1
    ),
    "halves added": lambda b, x: b.Concat(*[b.Add(*split_in_halves(b, x))] * 2, axis=1),
    "dense": lambda b, x: b.add_conv(b.Concat(x, b.Relu(x), axis=1), 2 * CHANNELS, CHANNELS),
    "resize": lambda b, x: b.Resize(
        b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), "", [1.0, 1, 2, 2]
    ),
}
CHANNEL_MIXING = {
    "softmax": lambda b, x: b.Softmax(x, axis=1),
    "grouped": lambda b, x: b.Conv(x, b.create_weights(CHANNELS, 2, 1, 1), group=CHANNELS // 2),
    "reversed": lambda b, x: b.Slice(x, [-1], [-99], [1], [-1]),
    "sized": lambda b, x: b.Resize(x, "", "", [1, CHANNELS, 6, 6]),
    "swap rows": lambda b, x: b.Concat(
        b.Slice(x, [3], [6], [2]), b.Slice(x, [0], [3], [2]), axis=2
    ),
    "constant part": lambda b, x: b.Slice(
        b.Concat(x, b.create_weights(1, 1, 6, 6), axis=1), [1], [9], [1]
    ),
}
BLOCKS = CHANNEL_PRESERVING | CHANNEL_MIXING


def build_chain(blocks):
    b = GraphBuilder([1, 3, 6, 6], opset=19)
    x = b.add_conv("x", 3, CHANNELS)
    for block in blocks:
        x = BLOCKS[block](b, x)
    return to_graph(b.build_model(b.add_conv(x, CHANNELS, 2)))


def build_masked_and_pruned(graph, rng):
    """Return one model with random channels' weights zeroed, and one with them removed."""
    flow, masked, pruned = ChannelFlow(graph), graph.copy(), graph.copy()
    pruned_ids = [
        c
        for group in flow.get_prunable_groups()
        for c in rng.permutation(group)[1:]
        if rng.random() < 0.6
    ]
    for masked_node, node in zip(masked.nodes, pruned.nodes, strict=True):
        if is_plain_conv(node):
            kernel, kept = node.inputs[1].values, flow.get_kept_indices(node.inputs[0], pruned_ids)
            masked_node.inputs[1] = create_constant(
                kernel * np.isin(range(kernel.shape[1]), kept)[:, None, None]
            )
            node.inputs[1] = create_constant(kernel[:, kept])
        flow.prune_node(node, pruned_ids)
    return to_model(masked), to_model(infer_shapes(pruned))


@settings(max_examples=150)
@given(st.lists(st.sampled_from(list(BLOCKS)), max_size=5), st.integers(0, 99))
def test_pruned_graph_equals_masked_graph(blocks, seed):
    assert_equivalent(*build_masked_and_pruned(build_chain(blocks), np.random.default_rng(seed)))


@pytest.mark.parametrize("block", BLOCKS)
def test_channels_are_prunable_only_through_channel_preserving_ops(block):
    assert bool(ChannelFlow(build_chain([block])).get_prunable_groups()) == (
        block in CHANNEL_PRESERVING
    )


@pytest.mark.parametrize("max_experts", [4, 0], ids=["experts", "mixed"])
def test_pruned_trained_detector_equals_masked_detector(monkeypatch, max_experts):
    monkeypatch.setattr(prepare_model, "MAX_STATIC_EXPERTS", max_experts)
    graph = prepare_model.prepare_model(
        onnx.load(DEMO_MODEL), MetadataOverrides(), prepare_model.Target()
    ).graph
    rng = np.random.default_rng(0)
    masked, pruned = build_masked_and_pruned(graph, rng)
    images = rng.integers(0, 255, graph.inputs[0].shape, np.uint8)
    assert pruned.ByteSize() < masked.ByteSize() / 2
    for pair in zip(compute_outputs(masked, images), compute_outputs(pruned, images), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-3)


@pytest.mark.parametrize(
    "attributes",
    [{}, {"pads": [1] * 4}, {"pads": [0, 1, 2, 0], "strides": [2, 1]}, {"dilations": [2, 2]}],
    ids=str,
)
def test_redundant_channel_ranks_first_and_refit_recovers_it(attributes):
    b = GraphBuilder([1, 4, 9, 9])
    model = b.build_model(
        b.Conv("x", b.create_weights(5, 4, 3, 3), b.create_weights(5), **attributes)
    )
    maps = b.rng.normal(1, 1, (100, 4, 9, 9)).astype(np.float32)
    maps[:, 2] = (maps[:, 0] + maps[:, 1] - maps[:, 3]) / 2
    (conv,) = to_graph(model).nodes
    patches = PatchStatistics(conv)
    for feature_map in maps[:90]:
        patches.add(feature_map, b.rng.random((40, 2)))
    order, errors = rank_channels([patches.compute_sensitivity(np.arange(4)[:, None])])
    assert errors[0] < errors[1] / 20 and errors.sum() == pytest.approx(1)

    kept = np.sort(order[1:])
    builder = GraphBuilder([1, 3, 9, 9])
    output = builder.Conv("x", *(item.values for item in patches.refit_weights(kept)), **attributes)
    (actual,) = compute_outputs(builder.build_model(output), maps[90:, kept])
    np.testing.assert_allclose(actual, compute_outputs(model, maps[90:])[0], atol=0.05)
