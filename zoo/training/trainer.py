"""Trains one network through one stage, an epoch at a time."""

import math
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from timm.utils import random_seed
from torch import nn
from torch.utils._pytree import tree_map
from ultralytics.utils.torch_utils import ModelEMA

from calib.progress import track_progress
from edge.core.errors import CheckError
from zoo.tasks.config import Stage
from zoo.tasks.device import DEVICE, HAS_BFLOAT16
from zoo.tasks.training_task import TrainingTask

MOMENTUM = 0.937
WEIGHT_DECAY = 5e-4
WARM_UP_EPOCHS = 3.0
FINAL_LR_FACTOR = 0.01  # multiplies the stage's learning rate
MAX_GRADIENT_NORM = 10.0
BN_CONVERGENCE_STEPS = 300
BN_RECALIBRATION_BATCHES = 16
MIN_RECALIBRATION_GAIN = 5  # in percentage points


class Trainer:
    """Owns a stage's optimizer and the exponential moving average (EMA) of its weights."""

    def __init__(self, task: TrainingTask, stage: Stage) -> None:
        self._task, self._stage = task, stage
        self._network = task.networks[stage.network]
        self._frozen = [self._network.get_submodule(name) for name in stage.frozen]
        for module in self._frozen:
            module.requires_grad_(False)
        self._optimizer = create_optimizer_v2(
            self._network, stage.optimizer, stage.lr, WEIGHT_DECAY, MOMENTUM, foreach=True
        )
        self._ema = ModelEMA(self._network)

    @property
    def ema_network(self) -> nn.Module:
        """The EMA network, which is the one that is validated and kept."""
        return self._ema.ema

    def train_epoch(self, epoch: int, title: str) -> float:
        """Train one epoch and return its mean loss. Raises CheckError if the loss diverges.

        The random state is seeded from `epoch`, so a resumed run equals an uninterrupted one.
        """
        task, stage = self._task, self._stage
        rng = np.random.default_rng([task.config.seed, epoch, *stage.name.encode()])
        random_seed(int(rng.integers(2**31)))
        batches = task.create_batches(stage, epoch, rng)
        self._set_train_mode(self._network)
        total_loss = torch.zeros((), device=DEVICE)
        for step, batch in enumerate(track_progress(batches, title), 1):
            for group in self._optimizer.param_groups:
                group["lr"] = compute_learning_rate(stage, epoch + (step - 0.5) / len(batches))
            images = task.normalize_images(batch["img"])
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_BFLOAT16):
                outputs = self._network(images)
            loss = task.compute_loss(stage, tree_map(torch.Tensor.float, outputs), batch)
            loss.backward()
            nn.utils.clip_grad_norm_(self._network.parameters(), MAX_GRADIENT_NORM, foreach=True)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._ema.update(self._network)
            total_loss += loss.detach()
        if not total_loss.isfinite():
            raise CheckError(f"training diverged in {title}; lower --lr")
        return float(total_loss) / len(batches)

    def evaluate(self) -> float:
        """Return the validation metric of the EMA network.

        Early in training, BatchNorm's running statistics lag so far behind the weights that a
        trained network can detect nothing. They are then recalibrated, but only if the metric
        clearly improves, since recalibration makes an untrained network too unstable to export
        exactly.
        """
        score = self._task.evaluate(self.ema_network, self._stage.size_wh)
        if self._ema.updates < BN_CONVERGENCE_STEPS:
            recalibrated = self._recalibrate_batch_norm()
            recalibrated_score = self._task.evaluate(recalibrated, self._stage.size_wh)
            if recalibrated_score >= score + MIN_RECALIBRATION_GAIN:
                self.ema_network.load_state_dict(recalibrated.state_dict())
                return recalibrated_score
        return score

    def finish(self) -> None:
        """Copy the EMA weights into the network, and unfreeze it."""
        self._network.load_state_dict(self.ema_network.state_dict())
        for module in self._frozen:
            module.requires_grad_(True)

    def get_state(self) -> dict[str, Any]:
        """Return the optimizer and EMA state, for a checkpoint."""
        return {
            "optimizer": self._optimizer.state_dict(),
            "averaged": self.ema_network.state_dict(),
            "updates": self._ema.updates,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Load the result of `get_state`."""
        self._optimizer.load_state_dict(state["optimizer"])
        self.ema_network.load_state_dict(state["averaged"])
        self._ema.updates = state["updates"]

    def _recalibrate_batch_norm(self) -> nn.Module:
        self._set_train_mode(network := deepcopy(self.ema_network))
        for module in network.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                module.reset_running_stats()
                module.momentum = None  # cumulative average
        last_epoch, rng = self._stage.epochs - 1, np.random.default_rng(0)
        batches = self._task.create_batches(self._stage, last_epoch, rng)
        with torch.no_grad():
            for batch in islice(batches, BN_RECALIBRATION_BATCHES):
                network(self._task.normalize_images(batch["img"]))
        return network.eval()

    def _set_train_mode(self, network: nn.Module) -> None:
        network.train()
        for name in self._stage.frozen:
            network.get_submodule(name).eval()  # also freezes its BatchNorm statistics


def compute_learning_rate(stage: Stage, epochs_done: float) -> float:
    """Return the rate after `epochs_done`: a linear warm-up, then cosine decay in each cycle."""
    warm_up = min(1.0, epochs_done / min(WARM_UP_EPOCHS, stage.epochs / 10))
    phase = (epochs_done / stage.epochs * stage.cycles) % 1
    decay = FINAL_LR_FACTOR + (1 - FINAL_LR_FACTOR) * (1 + math.cos(math.pi * phase)) / 2
    return stage.lr * warm_up * decay
