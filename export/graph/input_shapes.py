"""Resolves the input shapes at which a source model can run."""

import ast
import math
from collections.abc import Mapping

import onnx

from edge.core.errors import InputError
from export.graph.editing import Shape, get_metadata
from export.graph.reference_runner import CannotRunError, create_sample_feed, get_inputs, run

_DEFAULT_SIZE_WH = (256, 256)  # for a model with a dynamic size and no `imgsz` metadata


def has_dynamic_batch(model: onnx.ModelProto) -> bool:
    """Return whether the first axis of any input is dynamic."""
    return any(_get_dimensions(info)[0] <= 0 for info in get_inputs(model))


def has_dynamic_size(model: onnx.ModelProto) -> bool:
    """Return whether any other axis of any input is dynamic."""
    return any(size <= 0 for info in get_inputs(model) for size in _get_dimensions(info)[1:])


def resolve_input_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Return a static shape for each input name. Raises InputError if there is no batch axis."""
    inputs = get_inputs(model)
    if not inputs or not all(map(_get_dimensions, inputs)):
        raise InputError("has no input, or a scalar one; the first axis of each must be the batch")
    trained_hw = get_metadata(model).get("imgsz")
    width, height = ast.literal_eval(trained_hw)[::-1] if trained_hw else _DEFAULT_SIZE_WH

    def get_shapes(batch_size: int) -> dict[str, Shape]:
        return {
            info.name: tuple(
                size if size > 0 else default
                for size, default in zip(
                    _get_dimensions(info), [batch_size, 3, height, width, *[1] * 9], strict=False
                )
            )
            for info in inputs
        }

    # A batch axis may be only nominally dynamic: a dynamic Conv's `group` fixes the traced size.
    gcd = math.gcd(*_get_dynamic_conv_groups(model)) if has_dynamic_batch(model) else 0
    candidates = (get_shapes(size) for size in range(1, gcd + 1) if gcd % size == 0)
    runnable = (shapes for shapes in candidates if not find_run_error(model, shapes))
    return next(runnable, get_shapes(1))


def find_run_error(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> str | None:
    """Return ONNX Runtime's error message for inputs of `shapes`, or None if `model` runs."""
    try:
        run(model, [create_sample_feed(model, shapes, seed=0)])
    except CannotRunError as error:
        return str(error)
    return None


def _get_dimensions(info: onnx.ValueInfoProto) -> list[int]:
    return [dim.dim_value for dim in info.type.tensor_type.shape.dim]


def _get_dynamic_conv_groups(model: onnx.ModelProto) -> list[int]:
    reshaped = {node.output[0] for node in model.graph.node if node.op_type == "Reshape"}
    return [
        next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
        for node in model.graph.node
        if node.op_type == "Conv" and node.input[1] in reshaped
    ]
