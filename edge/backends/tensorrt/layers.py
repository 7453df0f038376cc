"""Parses TensorRT's layer information. Q/DQ nodes request INT8, but the builder decides."""

import re

import msgspec

from edge.backends.protocol import Layer
from edge.core.errors import CheckError

_CONVOLUTION = re.compile("conv|correlation", re.IGNORECASE)  # Myelin says "correlation"


class _Tensor(msgspec.Struct):
    format_and_type: str = msgspec.field(default="", name="Format/Datatype")  # "... Int8 format"
    type: str = msgspec.field(default="", name="Datatype")  # separate in later releases


class _Layer(msgspec.Struct, rename="pascal"):
    name: str
    layer_type: str = ""
    inputs: list[_Tensor] = []


class _Engine(msgspec.Struct, rename="pascal"):
    layers: list[_Layer]


def parse_layers(information: str) -> list[Layer]:
    """Parse the engine inspector's JSON. Raises CheckError if it has no layer details.

    A layer computes in the type of its first input; its output has the next layer's type.
    """
    try:
        layers = msgspec.json.decode(information, type=_Engine).layers
    except msgspec.DecodeError as error:
        raise CheckError(f"TensorRT's list of layers cannot be read ({error})") from error
    return [
        Layer(layer.name, bool(_CONVOLUTION.search(layer.layer_type)), _is_int8(layer.inputs[0]))
        for layer in layers
        if layer.inputs  # constants compute nothing
    ]


def _is_int8(tensor: _Tensor) -> bool:
    return bool(re.search(r"\bint8\b", f"{tensor.format_and_type} {tensor.type}", re.IGNORECASE))
