"""Prints the members of TensorRT's real bindings as JSON: signatures, or an enum's values."""

import json
import re

import tensorrt_bindings as trt


def describe_member(name, member):
    """pybind11 starts a docstring with the signature, or numbers those of the overloads."""
    if isinstance(member, property):
        return {"settable": member.fset is not None}
    if not callable(member):
        return {"value": getattr(member, "value", None)}
    pattern = rf"^(?:\d+\. )?{name}\((.*)\) -> (.+)$"
    return {"overloads": re.findall(pattern, member.__doc__ or "", re.MULTILINE)}


classes = {
    class_name: {name: describe_member(name, getattr(kind, name)) for name in dir(kind)}
    for class_name, kind in vars(trt).items()
    if isinstance(kind, type)
}
print(json.dumps({"version": trt.__version__, "classes": classes}, default=str))
