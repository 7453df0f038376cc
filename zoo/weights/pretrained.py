"""Loads initial weights from a file or from the model hub."""

import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from edge.core.errors import InputError
from zoo.weights.ultralytics_file import load_ultralytics

MIN_MATCHING_FRACTION = 0.5  # of all weights; heads and replaced layers never match


@contextmanager
def translate_hub_errors(name: str, alternative: str = "--weights FILE") -> Iterator[None]:
    """Turn a failed download of `name` into an InputError that suggests `alternative`."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{name}: cannot download the pretrained weights from the model hub "
            f"({type(error).__name__}); give {alternative}, or train without them with --scratch"
        ) from error


def load_weights(network: nn.Module, path: Path, renamed: Mapping[str, str] | None = None) -> None:
    """Load each tensor whose name and shape match. Raises InputError if too few do.

    `renamed` maps regular expressions in the file's tensor names to their replacements.
    """
    tensors = _read_tensors(path)
    for pattern, replacement in (renamed or {}).items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    state = network.state_dict()
    matching = {
        name: t for name, t in tensors.items() if name in state and state[name].shape == t.shape
    }
    fraction = sum(t.numel() for t in matching.values()) / sum(t.numel() for t in state.values())
    if fraction < MIN_MATCHING_FRACTION:
        raise InputError(
            f"{path.name}: matches only {fraction:.0%} of this network; give --weights of the same "
            "system and --width, or train without any with --scratch"
        )
    network.load_state_dict(matching, strict=False)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    path.stat()  # safetensors' error for a missing file omits the path
    try:
        content: Any = (
            load_file(path)
            if path.suffix == ".safetensors"
            else torch.load(path, map_location="cpu", weights_only=True)
        )
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, SafetensorError) as error:
        if path.suffix == ".pt":
            return load_ultralytics(path).network.state_dict()
        raise InputError(
            f"{path}: contains no weights; give a checkpoint, a state dict, a .safetensors file or "
            "an Ultralytics .pt"
        ) from error
    # The nesting keys of flawgate, YOLOX and timm.
    for key in ("networks", "model", "state_dict"):
        content = content.get(key, content) if isinstance(content, dict) else {}
    return {name: value for name, value in content.items() if isinstance(value, Tensor)}
