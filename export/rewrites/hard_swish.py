"""Rewrites `x * relu6(x + 3) / 6`, in any order, as `x * HardSigmoid(x)`: two nodes, not four."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from export.graph.editing import (
    Array,
    add_node,
    get_producer,
    get_run_time_inputs,
    get_single_consumer,
    is_constant,
    replace_producer,
)
from export.graph.pass_result import PassResult

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Clip": np.clip,
    "Div": np.divide,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Relu": lambda values: np.maximum(values, 0),
}
_SAMPLE_POINTS = np.concatenate([np.linspace(-8, 8, 65), [-1e4, 1e4]])
_HARD_SIGMOID = np.clip(_SAMPLE_POINTS / 6 + 0.5, 0, 1)
_MAX_CHAIN_LENGTH = 5


def fuse_hard_swish(graph: gs.Graph) -> Iterator[PassResult]:
    """Fuse each h-swish and h-sigmoid chain, and yield a result for each."""
    for first in [node for node in graph.nodes if node.op in ("Add", "Div", "Mul")]:
        if len(get_run_time_inputs(first)) != 1 or not first.outputs:
            continue
        (source,) = get_run_time_inputs(first)
        for end, values in reversed(list(_evaluate_chain(graph, source, first))):
            is_swish = np.allclose(values, _SAMPLE_POINTS * _HARD_SIGMOID, rtol=1e-3, atol=0)
            if is_swish or np.allclose(values, _HARD_SIGMOID, rtol=1e-3, atol=0):
                name = get_producer(end).name
                sigmoid = add_node(graph, "HardSigmoid", source, alpha=1 / 6)
                fused = add_node(graph, "Mul", source, sigmoid) if is_swish else sigmoid
                replace_producer(end, fused)
                rewrite = "h-swish" if is_swish else "h-sigmoid"
                yield PassResult(rewrite, name, True, "now HardSigmoid")
                break


def _evaluate_chain(
    graph: gs.Graph, source: gs.Variable, node: gs.Node
) -> Iterator[tuple[gs.Variable, Array]]:
    """Yield each tensor in a chain of scalar arithmetic on `source`, with its sampled values."""
    known = {source.name: _SAMPLE_POINTS}
    for _ in range(_MAX_CHAIN_LENGTH):
        operands = [
            t.values.item() if is_constant(t) and t.values.size == 1 else known.get(t.name)
            for t in node.inputs
        ]
        arity = {"Clip": 3, "Relu": 1}.get(node.op, 2)
        if len(operands) != arity or any(x is None for x in operands) or not node.outputs:
            return
        result = node.outputs[0]
        with np.errstate(all="ignore"):
            known[result.name] = _ARITHMETIC[node.op](*operands)
        yield result, known[result.name]
        if (node := get_single_consumer(graph, result, *_ARITHMETIC)) is None:
            return
