"""Training checkpoints. They contain only tensors and JSON, so loading one runs no code."""

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import torch

from edge.core.errors import InputError
from edge.io.atomic import write_file
from zoo.data.merging import DatasetFingerprint
from zoo.tasks.config import TrainingConfig


class Run(msgspec.Struct, frozen=True):
    """The identity of a run. Equal runs train the same model, so one can resume the other."""

    system: str
    config: TrainingConfig = msgspec.field(name="recipe")
    inventory: DatasetFingerprint
    start: str  # "scratch", "default", or the SHA-256 of the initial weights file


class Epoch(msgspec.Struct, frozen=True):
    """The mean training loss, validation score and duration of one epoch."""

    stage: str
    loss: float
    score: float | None  # None if this epoch was not validated
    seconds: float


class Progress(msgspec.Struct, frozen=True):
    """The completed epochs of a run."""

    run: Run
    epochs: list[Epoch]
    is_finished: bool


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run after an epoch."""

    progress: Progress
    networks: dict[str, dict[str, Any]]  # state dicts, by their keys in `TrainingTask.networks`
    trainer_state: dict[str, Any]  # optimizer and EMA state; empty between stages

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        content, progress = io.BytesIO(), msgspec.json.encode(self.progress).decode()
        saved = {"progress": progress, "networks": self.networks, "learner": self.trainer_state}
        torch.save(saved, content)
        write_file(path, content.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a checkpoint onto the CPU. Raises InputError if `path` is not one."""
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            progress = msgspec.json.decode(saved["progress"], type=Progress)
            return cls(progress, saved["networks"], saved["learner"])
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
            raise InputError(
                f"{path}: not a checkpoint of `flawgate train`; give the .ckpt file "
                "next to a trained model, or give other weights with --weights"
            ) from error
