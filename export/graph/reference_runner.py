"""Runs graphs on ONNX Runtime without optimization, to probe subgraphs and verify rewrites."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from edge.backends.onnxruntime import open_session
from export.graph.editing import Array, Shape

type Feed = Mapping[str, Array]


class CannotRunError(Exception):
    """ONNX Runtime failed to run a graph. Its own exceptions share no specific base class."""


def run(model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[list[Array]]:
    """Return the outputs of `model` for each of `feeds`, or raise CannotRunError."""
    try:
        session = open_session(model.SerializeToString(), optimize=False)
        return [session.run(None, feed) for feed in feeds]
    except Exception as error:
        raise CannotRunError(str(error).strip().splitlines()[0]) from error


def run_single_input_model(model: onnx.ModelProto, inputs: Sequence[Array]) -> Array:
    """Return the first output for each of `inputs`, stacked, as float64."""
    (info,) = model.graph.input
    shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
    feeds = [{info.name: values.reshape(shape).astype(get_dtype(info))} for values in inputs]
    return np.stack([outputs[0] for outputs in run(model, feeds)]).astype(np.float64)


def get_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs of `model` without the initializers that older exporters list there."""
    initializers = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in initializers]


def create_sample_feed(model: onnx.ModelProto, shapes: Mapping[str, Shape], seed: int) -> Feed:
    """Return noise whose amplitude varies by sample and channel, so that attention varies too."""
    rng, feed = np.random.default_rng(seed), {}
    for info in get_inputs(model):
        shape, dtype = shapes[info.name], get_dtype(info)
        level = rng.uniform(0.1, 1, shape[:2] + (1,) * len(shape[2:]))
        values = np.asarray(level * rng.random(shape))
        feed[info.name] = (values * 255 if dtype == np.uint8 else values).astype(dtype)
    return feed


def get_tolerance(*tensors: gs.Tensor) -> float:
    """Return the relative error that rounding can cause in the precision of `tensors`."""
    return 1e-2 if any(tensor.dtype == np.float16 for tensor in tensors) else 1e-5


def compute_relative_error(actual: Array, expected: Array) -> float:
    """Return the maximum absolute difference over the maximum magnitude in `expected`."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    error = np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=1e-30)
    return float(np.nan_to_num(error, nan=np.inf))


def get_dtype(info: onnx.ValueInfoProto) -> np.dtype[np.generic]:
    """Return the NumPy element type of a graph input."""
    return onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
