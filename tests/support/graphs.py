"""Builds and runs small ONNX graphs without using the code under test."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edge.backends.onnxruntime import open_session


class GraphBuilder:
    """`b.Relu(x)` adds a node and returns its output's name. Arrays and lists become constants."""

    def __init__(self, shape, opset=17, dtype=np.float32, seed=0):
        self.shape, self.opset, self.dtype = shape, opset, dtype
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants = [], []

    def __getattr__(self, op):
        def add_node(*inputs, **attributes):
            name = f"t{len(self.nodes)}"
            names = [
                value if isinstance(value, str) else self.add_constant(value) for value in inputs
            ]
            self.nodes.append(helper.make_node(op, names, [name], f"n{name}", **attributes))
            return name

        return add_node

    def add_constant(self, values):
        values = np.asarray(values)
        values = values.astype(self.dtype) if values.dtype.kind == "f" else values
        self.constants.append(numpy_helper.from_array(values, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def create_weights(self, *shape):
        return self.rng.normal(0, 0.5, shape)

    def add_conv(self, x, in_channels, out_channels, size=3, stride=1):
        kernel = (
            self.create_weights(out_channels, in_channels, size, size)
            * 2
            / (size * in_channels**0.5)
        )
        return self.Conv(
            x, kernel, self.create_weights(out_channels), pads=[size // 2] * 4, strides=[stride] * 2
        )

    def add_batch_norm(self, x, channels):
        gain, shift, mean = self.create_weights(3, channels)
        return self.BatchNormalization(x, gain, shift, mean, self.rng.uniform(0.5, 2, channels))

    def add_sum(self, x, axis):
        if self.opset < 13:
            return self.ReduceSum(x, axes=[axis], keepdims=0)
        return self.ReduceSum(x, [axis], keepdims=0)

    def build_model(self, *outputs, **metadata):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        graph = helper.make_graph(
            self.nodes,
            "test",
            [helper.make_tensor_value_info("x", element_type, self.shape)],
            [helper.make_tensor_value_info(name, element_type, None) for name in outputs],
            self.constants,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        helper.set_model_props(model, {key: repr(value) for key, value in metadata.items()})
        return onnx.shape_inference.infer_shapes(model, data_prop=True)


def count_ops(model):
    return Counter(node.op_type for node in model.graph.node)


def compute_outputs(model, samples):
    """Run `samples` in batches of the model's batch size, and concatenate each output."""
    session = open_session(model.SerializeToString(), optimize=False)
    (source,) = session.get_inputs()
    batch_size = source.shape[0] if isinstance(source.shape[0], int) else len(samples)
    runs = [
        session.run(None, {source.name: x}) for x in np.split(samples, len(samples) // batch_size)
    ]
    return [np.concatenate(outputs).astype(np.float64) for outputs in zip(*runs, strict=True)]


def assert_equivalent(original, rewritten, count=2, tolerance=1e-4):
    onnx.checker.check_model(rewritten, full_check=True)
    source = original.graph.input[0].type.tensor_type
    shape = [count, *(dim.dim_value for dim in source.shape.dim[1:])]
    rng = np.random.default_rng(5)
    samples = rng.random(shape) * rng.random(shape[:2] + [1] * len(shape[2:]))
    samples = samples.astype(helper.tensor_dtype_to_np_dtype(source.elem_type))
    pairs = zip(
        compute_outputs(original, samples), compute_outputs(rewritten, samples), strict=True
    )
    for expected, actual in pairs:
        assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
    for side in ("input", "output"):
        expected, actual = (getattr(model.graph, side) for model in (original, rewritten))
        assert [info.name for info in actual] == [info.name for info in expected]


def assert_no_dynamic_conv(model, form="experts"):
    constants = {tensor.name for tensor in model.graph.initializer}
    assert not count_ops(model).keys() & {"Einsum", "BatchNormalization"}
    if form == "experts":
        assert all(n.input[1] in constants for n in model.graph.node if n.op_type == "Conv")
