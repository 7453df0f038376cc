"""Least-squares refit of a convolution's weights after input channels are pruned."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from edge.core.array_types import Floats, Indices
from export.graph.editing import Array, create_constant, get_weights

# Roughly INT8's noise as a fraction of the variance, so the fit cannot depend on what quantization
# erases. It regularizes toward the trained kernel, so an inactive channel keeps its weights.
_DAMPING = 1e-3
_FLOAT32_NOISE = 1e-7
_MAP_BATCH_SIZE = 8  # one wide product is several times as fast as many narrow ones

type Doubles = NDArray[np.float64]


class Sensitivity(NamedTuple):
    """How one convolution's output depends on a group of its input channels."""

    inverse_covariance: Doubles  # channel x tap x channel x tap
    weights: Doubles  # channel x tap x filter, scaled to unit output variance


class PatchStatistics:
    """The mean and covariance of the input patches of `conv`."""

    def __init__(self, conv: gs.Node) -> None:
        self._conv = conv
        kernel, self._bias = get_weights(conv)
        self._filters, self._window = kernel.reshape(len(kernel), -1), kernel.shape[2:]
        self._count = 0
        self._pending: list[Floats] = []
        self._sums = np.zeros(self._filters.shape[1])
        self._products = np.zeros((len(self._sums),) * 2)

    def add(self, feature_map: Floats, normalized_xy: Array) -> None:
        """Accumulate the patches of `feature_map` (CHW) at the points `normalized_xy`."""
        attributes, size = self._conv.attrs, np.array(self._conv.outputs[0].shape[2:])
        cells = (normalized_xy[:, ::-1] * size).astype(int).clip(0, size - 1)
        corners = cells * attributes.get("strides", 1) - attributes.get("pads", (0, 0))[:2]
        offsets = np.indices(self._window).reshape(2, -1).T * attributes.get("dilations", 1)
        coordinates = corners[:, None] + offsets
        rows, columns = clipped = coordinates.clip(0, np.subtract(feature_map.shape[1:], 1)).T
        padded = feature_map[:, rows, columns] * (clipped == coordinates.T).all(axis=0)
        self._pending.append(padded.reshape(len(self._sums), -1))
        if len(self._pending) == _MAP_BATCH_SIZE:
            self._accumulate_pending()

    def refit_weights(self, kept: Indices) -> list[gs.Constant]:
        """Return the kernel and bias that best reproduce the output from the `kept` channels."""
        (mean, covariance), taps = self._moments, self._get_tap_indices(kept)
        fitted = np.linalg.solve(covariance[np.ix_(taps, taps)], covariance[taps] @ self._filters.T)
        bias = self._bias + self._filters @ mean - fitted.T @ mean[taps]
        kernel = fitted.T.reshape(len(bias), len(kept), *self._window)
        return [create_constant(kernel, np.float32), create_constant(bias, np.float32)]

    def compute_sensitivity(self, channel_indices: Indices) -> Sensitivity:
        """Return the sensitivity to a group of channels. Each row of `channel_indices` lists the
        input indices at which one channel occurs.
        """
        (_, covariance), taps = self._moments, self._get_tap_indices(channel_indices)
        variance = ((self._filters @ covariance) * self._filters).sum()
        inverse: Array = np.linalg.inv(covariance)[np.ix_(taps.ravel(), taps.ravel())]
        weights = self._filters.T[taps] / np.sqrt(variance + 1e-12)
        return Sensitivity(inverse.reshape(taps.shape * 2), weights)

    def _accumulate_pending(self) -> None:
        if self._pending:
            patches, self._pending = np.hstack(self._pending), []
            self._count += patches.shape[1]
            self._sums += patches.sum(axis=1, dtype=np.float64)
            self._products += patches @ patches.T

    @cached_property
    def _moments(self) -> tuple[Doubles, Doubles]:
        self._accumulate_pending()
        mean = self._sums / self._count
        covariance: Doubles = self._products / self._count - np.outer(mean, mean)
        rounding = _FLOAT32_NOISE * self._products.trace() / self._count
        damping = _DAMPING * covariance.diagonal().mean() + rounding + 1e-9
        covariance += np.eye(len(mean)) * damping
        return mean, covariance

    def _get_tap_indices(self, channel_indices: Indices) -> Indices:
        """Return the indices of these channels' values in a flattened patch."""
        by_channel = np.arange(len(self._sums)).reshape(-1, int(np.prod(self._window)))
        return by_channel[channel_indices].reshape(*channel_indices.shape[:-1], -1)


def rank_channels(sensitivities: Sequence[Sensitivity]) -> tuple[Indices, Doubles]:
    """Return the channels in pruning order, and the error that pruning each one adds.

    This is Hassibi and Stork's optimal brain surgeon, applied to whole channels. It overwrites the
    arrays in `sensitivities`.
    """
    remaining, order, errors = np.arange(len(sensitivities[0].weights)), [], []
    while len(remaining):
        costs = sum(
            (np.linalg.solve(inverse[remaining, :, remaining], w[remaining]) * w[remaining]).sum(
                (1, 2)
            )
            for inverse, w in sensitivities
        )
        selected = remaining[np.argmin(costs)]
        for inverse, weights in sensitivities:
            compensation = inverse[:, :, selected] @ np.linalg.inv(inverse[selected, :, selected])
            weights -= compensation @ weights[selected]
            inverse -= np.tensordot(compensation, inverse[selected], 1)
        order.append(selected)
        errors.append(np.min(costs))
        remaining = remaining[remaining != selected]
    return np.array(order), np.array(errors)
