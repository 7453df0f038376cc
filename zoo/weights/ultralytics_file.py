"""Loads an Ultralytics `.pt`, which is a pickle of the network's objects and can run code."""

import importlib.util
import logging
import math
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from edge.core.errors import InputError

log = logging.getLogger(__name__)


class UltralyticsModel(NamedTuple):
    """An FP32 network in evaluation mode, and its training size rounded up to a multiple of 32."""

    network: nn.Module
    side_px: int


def load_ultralytics(path: Path, imports: Sequence[Path] = ()) -> UltralyticsModel:
    """Load the checkpoint at `path`. `imports` are Python files that define its custom layers."""
    path.stat()
    log.warning("loading %s runs any code in it; use only files that you trust", path)
    modules = [_import_file(file) for file in imports]

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError) as error:
                # Custom layers are usually defined in a training script or a patched Ultralytics.
                for custom_module in modules:
                    if hasattr(custom_module, name):
                        return getattr(custom_module, name)
                raise InputError(
                    f"{path}: needs the class {name} (from {module}); give the file that defines "
                    "it to `flawgate export` or `build` with --import FILE.py"
                ) from error

    pickle_module = ModuleType("pickle")
    vars(pickle_module).update(
        Unpickler=Unpickler, load=lambda file, **kw: Unpickler(file, **kw).load()
    )
    message = f"{path}: not an Ultralytics checkpoint; give its best.pt or last.pt, or an ONNX file"
    try:
        saved = torch.load(path, "cpu", pickle_module, weights_only=False)
    except InputError:
        raise
    except Exception as error:  # a pickle may raise anything
        raise InputError(message) from error
    network = saved.get("ema") or saved.get("model") if isinstance(saved, dict) else None
    if not isinstance(network, nn.Module) or not hasattr(network, "names"):
        raise InputError(message)
    side_px = int(np.max(saved.get("train_args", {}).get("imgsz", 640)))
    return UltralyticsModel(network.float().eval(), math.ceil(side_px / 32) * 32)


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(file.stem, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"--import {file}: not a Python file; check the path")
    if (loaded := sys.modules.get(file.stem)) and loaded.__spec__ == spec:
        return loaded  # executing it again would create new classes, which pickle rejects
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    sys.path.append(str(file.parent))  # for its own imports
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"--import {file}: fails with {error!r}; correct it") from error
    return module
