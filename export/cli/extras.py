"""Checks that the optional dependencies of a subcommand are installed."""

from importlib.util import find_spec

from edge.core.errors import InputError


def require_export_extra() -> None:
    """Raise InputError unless the `export` extra is installed."""
    if not find_spec("onnx_graphsurgeon"):
        raise InputError("only the runtime is installed; install flawgate with its [export] extra")


def require_train_extra() -> None:
    """Raise InputError unless the `train` extra is installed."""
    if not all(map(find_spec, ("torch", "timm", "ultralytics"))):
        raise InputError("this needs torch; install flawgate with its [train] extra")
