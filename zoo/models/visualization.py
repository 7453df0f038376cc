"""Plots of a trained network's attention."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

from edge.core.array_types import Floats


def compute_grad_cam(network: nn.Module, layer: nn.Module, image: Tensor, class_id: int) -> Floats:
    """Return the Grad-CAM of `layer` for `class_id`, from 0 to 1, at the size of `image`."""
    activations: list[Tensor] = []
    with layer.register_forward_hook(lambda _, __, output: activations.append(output)):
        (logits,) = network(image)
    (gradient,) = torch.autograd.grad(logits[class_id] - logits.mean(), activations)
    evidence = (gradient.mean((2, 3), keepdim=True) * activations[0]).sum(1, keepdim=True).relu()
    heat = functional.interpolate(evidence.detach(), image.shape[2:], mode="bilinear")[0, 0]
    return (heat / heat.max().clamp(min=1e-12)).cpu().numpy()


def plot_heat_maps(rows: Mapping[str, Sequence[tuple[Tensor, Floats]]]) -> bytes:
    """Return a PNG with one row per class, showing each image next to its heat map overlay."""
    column_count = 2 * max(map(len, rows.values()))
    figure = Figure(figsize=(1.1 * column_count, 1.4 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), column_count, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for row, (name, examples) in zip(grid, rows.items(), strict=True):
        row[0].set_title(name, loc="left", parse_math=False)
        for index, (image, heat) in enumerate(examples):
            for axes in row[2 * index : 2 * index + 2]:
                axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy())
            row[2 * index + 1].imshow(heat, cmap="inferno", alpha=0.55, vmin=0, vmax=1)
    return _encode_png(figure)


def plot_attention(layers: Mapping[str, Mapping[str, Floats]]) -> bytes:
    """Return a PNG of the mean and deviation of (image, kernel) weights, by layer and class."""
    figure = Figure(figsize=(8, 2.6 * len(layers)), layout="constrained")
    grid = figure.subplots(len(layers), squeeze=False)[:, 0]
    for axes, (layer, classes) in zip(grid, layers.items(), strict=True):
        means = np.array([weights.mean(axis=0) for weights in classes.values()])
        deviations = np.array([weights.std(axis=0) for weights in classes.values()])
        positions, width = np.arange(len(classes)), 0.8 / means.shape[1]
        for kernel, (mean, deviation) in enumerate(zip(means.T, deviations.T, strict=True)):
            left = positions - 0.4 + kernel * width
            axes.bar(left, mean, width, yerr=deviation, align="edge", label=f"kernel {kernel + 1}")
        axes.set_xticks(positions, list(classes), parse_math=False)
        axes.set(title=layer, ylabel="attention")
    grid[0].legend(loc="upper left", bbox_to_anchor=(1, 1))
    return _encode_png(figure)


def _encode_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()
