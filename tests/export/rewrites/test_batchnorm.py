import pytest

from export.rewrites.apply import apply_rewrites
from tests.support.graphs import GraphBuilder, assert_equivalent, count_ops

FOLDABLE = {
    "conv": lambda b: [b.add_batch_norm(b.add_conv("x", 4, 6), 6)],
    "no bias": lambda b: [b.add_batch_norm(b.Conv("x", b.create_weights(6, 2, 3, 3), group=2), 6)],
    "twice": lambda b: [b.add_batch_norm(b.add_batch_norm(b.add_conv("x", 4, 6), 6), 6)],
    "transposed": lambda b: [
        b.add_batch_norm(b.ConvTranspose("x", b.create_weights(4, 4, 2, 2)), 4)
    ],
    "transposed groups": lambda b: [
        b.add_batch_norm(
            b.ConvTranspose("x", b.create_weights(4, 3, 2, 2), b.create_weights(6), group=2), 6
        )
    ],
    "gemm": lambda b: [
        b.add_batch_norm(
            b.Gemm(
                b.Flatten("x"), b.create_weights(100, 7), b.create_weights(1), alpha=0.5, beta=3.0
            ),
            7,
        )
    ],
    "gemm transposed": lambda b: [
        b.add_batch_norm(b.Gemm(b.Flatten("x"), b.create_weights(7, 100), transB=1), 7)
    ],
    "shared kernel": lambda b: [
        b.add_batch_norm(b.Conv("x", kernel := b.add_constant(b.create_weights(4, 4, 3, 3))), 4),
        b.add_batch_norm(b.Conv("x", kernel), 4),
        b.Conv("x", kernel),
    ],
}
UNFOLDABLE = {
    "another consumer": lambda b: [b.Add(y := b.add_conv("x", 4, 4), b.add_batch_norm(y, 4))],
    "also an output": lambda b: [y := b.add_conv("x", 4, 4), b.add_batch_norm(y, 4)],
    "follows Relu": lambda b: [b.add_batch_norm(b.Relu(b.add_conv("x", 4, 4)), 4)],
    "follows an input": lambda b: [b.add_batch_norm("x", 4)],
    "computed at run time": lambda b: [b.add_batch_norm(b.Conv("x", b.Tanh("x")), 2)],
}


@pytest.mark.parametrize("case", FOLDABLE)
def test_batchnorm_after_static_layer_is_folded(case):
    b = GraphBuilder([2, 4, 5, 5])
    original = b.build_model(*FOLDABLE[case](b))
    rewritten = apply_rewrites(original).model
    assert "BatchNormalization" not in count_ops(rewritten)
    assert_equivalent(original, rewritten)


@pytest.mark.parametrize("reason", UNFOLDABLE)
def test_batchnorm_unfoldable_is_skipped_with_reason(reason):
    b = GraphBuilder([2, 4, 5, 5])
    original = b.build_model(*UNFOLDABLE[reason](b))
    rewritten = apply_rewrites(original)
    assert not rewritten.outcomes[-1].changed
    assert reason in rewritten.outcomes[-1].detail
    assert count_ops(rewritten.model) == count_ops(original)
    assert_equivalent(original, rewritten.model)
