import numpy as np
import pytest

from export.rewrites.apply import apply_rewrites
from tests.support.graphs import GraphBuilder, assert_equivalent, count_ops


def add_focus(b, x, corners=((0, 0), (1, 0), (0, 1), (1, 1))):
    return b.Concat(*(b.Slice(x, [*yx], [999, 999], [2, 3], [2, 2]) for yx in corners), axis=1)


def add_unshuffle(b, x):
    blocks = b.Transpose(b.Reshape(x, [2, 3, 4, 2, 6, 2]), perm=[0, 1, 3, 5, 2, 4])
    return b.Reshape(blocks, [2, 12, 4, 6])


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize(
    "add_stack", [add_focus, add_unshuffle, lambda b, x: b.SpaceToDepth(x, blocksize=2)]
)
def test_space_to_depth_before_conv_is_folded(add_stack, size, stride):
    b = GraphBuilder([2, 3, 8, 12])
    original = b.build_model(
        b.add_batch_norm(b.add_conv(add_stack(b, "x"), 12, 5, size, stride), 5)
    )
    rewritten = apply_rewrites(original, batch=3).model
    assert count_ops(rewritten) == {"Conv": 1}
    assert_equivalent(original, rewritten, count=6)


def test_space_to_depth_ignores_slices_that_drop_pixels():
    b = GraphBuilder([2, 3, 8, 12])
    original = b.build_model(b.add_conv(add_focus(b, "x", [(0, 0), (1, 0), (0, 1), (0, 0)]), 12, 5))
    assert count_ops(apply_rewrites(original).model) == count_ops(original)


def add_relu6(b, x, shift=3.0):
    return b.Clip(b.Add(x, shift), 0.0, 6.0)


HARD_SWISHES = (
    lambda b, x: b.Div(b.Mul(x, add_relu6(b, x)), 6.0),
    lambda b, x: b.Mul(b.Div(add_relu6(b, x), 6.0), x),
    lambda b, x: b.Mul(x, b.Mul(b.Min(b.Relu(b.Add(3.0, x)), 6.0), 1 / 6)),
    lambda b, x: b.Mul(x, b.Clip(b.Add(b.Div(x, 6.0), 0.5), 0.0, 1.0)),
)


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize("add_hard_swish", HARD_SWISHES)
def test_hard_swish_fuses_to_two_nodes(add_hard_swish, opset):
    b = GraphBuilder([1, 3, 6, 6], opset)
    original = b.build_model(add_hard_swish(b, b.Conv("x", 9 * b.create_weights(8, 3, 1, 1))))
    rewritten = apply_rewrites(original).model
    assert count_ops(rewritten) == {"Conv": 1, "HardSigmoid": 1, "Mul": 1}
    assert_equivalent(original, rewritten)


def test_hard_swish_ignores_different_shift():
    b = GraphBuilder([1, 3, 6, 6])
    original = b.build_model(b.Div(b.Mul("x", add_relu6(b, "x", 2.9)), 6.0))
    assert not apply_rewrites(original).outcomes


@pytest.mark.parametrize("opset", [11, 18])
def test_split_attention_is_flattened_to_rank_4(opset):
    b = GraphBuilder([2, 8, 5, 5], opset)
    view = b.Reshape(b.Relu("x"), [2, 2, 4, 5, 5])
    logits = b.add_conv(b.GlobalAveragePool(b.add_sum(view, 1)), 4, 8, size=1)
    original = b.build_model(
        b.add_sum(b.Mul(view, b.Reshape(b.Sigmoid(logits), [2, 2, 4, 1, 1])), 1)
    )
    rewritten = apply_rewrites(original).model
    assert "ReduceSum" not in count_ops(rewritten)
    assert max(len(v.type.tensor_type.shape.dim) for v in rewritten.graph.value_info) == 4
    assert_equivalent(original, rewritten)


def test_fold_constants_keeps_data_dependent_shape():
    b = GraphBuilder([1, 50])
    count = b.Shape(b.NonZero(b.Greater("x", 0.2)))
    original = b.build_model(b.Mul("x", b.Cast(b.Gather(count, np.array(1)), to=1)))
    assert_equivalent(original, apply_rewrites(original).model, count=4)


def test_rewrites_accept_constant_output_and_glob_characters_in_names():
    b = GraphBuilder([1, 3, 6, 6])
    b.add_batch_norm(b.add_conv("x", 3, 4), 4)
    b.nodes[-1].output[0] = "features[0]"
    original = b.build_model("features[0]", b.Constant(value_floats=[1.0]))
    rewritten = apply_rewrites(original).model
    assert count_ops(rewritten) == {"Conv": 1, "Constant": 1}
    assert_equivalent(original, rewritten)
