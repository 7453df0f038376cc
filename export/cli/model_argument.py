"""The model argument of `export` and `build`: an ONNX file or an Ultralytics checkpoint."""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge.core.errors import CheckError, InputError
from export.cli.extras import require_train_extra


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add the model path and `--import` to `parser`."""
    parser.add_argument(
        "model",
        type=Path,
        metavar="IN.onnx",
        help="an ONNX model, or an Ultralytics .pt, whose code runs when it is loaded",
    )
    parser.add_argument(
        "--import",
        dest="imports",
        type=Path,
        action="append",
        default=[],
        metavar="FILE.py",
        help="a file that defines a .pt's custom layers",
    )


@contextmanager
def open_as_onnx(arguments: Namespace) -> Iterator[Path]:
    """Yield the model's path, or that of a temporary ONNX export if it is a .pt file."""
    path = arguments.model
    if path.suffix == ".ckpt":
        raise InputError(f"{path}: is a training checkpoint; give {path.with_suffix('.onnx')}")
    if path.suffix != ".pt":
        if arguments.imports:
            raise InputError(f"--import is for the classes of a .pt; omit it for {path}")
        yield path
        return
    require_train_extra()
    from zoo.training.convert import convert_to_onnx

    with tempfile.TemporaryDirectory() as directory:
        exported = Path(directory, f"{path.stem}.onnx")
        exported.write_bytes(convert_to_onnx(path, arguments.imports))
        try:
            yield exported
        except (InputError, CheckError) as error:
            raise type(error)(str(error).replace(str(exported), str(path))) from error
