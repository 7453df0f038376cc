"""Renders one side of a cigarette in a long, thin frame, with the filter on the left."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from calib.synthetic.paint import Field, add_sensor_noise, apply_tint, create_texture, to_coverage
from edge.core.array_types import Image

FRAME_WH = (1200, 142)
_PAPER_BGR, _TIPPING_BGR, _TOBACCO_BGR = (0.98, 1.0, 1.0), (0.36, 0.66, 0.92), (0.16, 0.28, 0.42)


class Cigarette:
    """The unlit colors of a defect-free cigarette, on which the painters draw defects."""

    def __init__(self, rng: Generator, size_wh: tuple[int, int]) -> None:
        self.rng = rng
        width, height = size_wh
        self.y, self.x = np.mgrid[:height, :width].astype(np.float32)
        self.radius = height * rng.uniform(0.36, 0.39)
        self.axis = height * rng.uniform(0.47, 0.53)
        self.start = width * rng.uniform(0.02, 0.04)
        self.joint, self.end = self.start + 0.31 * width, self.start + 0.94 * width
        self.colors = apply_tint(np.ones_like(self.x), np.array(_PAPER_BGR, np.float32))
        self.paint(to_coverage(self.joint - self.x), _TIPPING_BGR)
        cork = create_texture(rng, self.x.shape, height / 25).clip(0.6, None) - 0.6
        self.colors *= 1 + 0.1 * (cork * (self.x < self.joint))[..., None]

    def paint(self, coverage: Field, color_bgr: tuple[float, float, float]) -> None:
        """Blend `color_bgr` into the surface, with `coverage` as the alpha channel."""
        self.colors += coverage[..., None] * (np.array(color_bgr, np.float32) - self.colors)

    def sample_point(self, left: float, right: float) -> tuple[float, float]:
        """Return a random (x, y) on the surface, between the columns `left` and `right`."""
        x = self.rng.uniform(left + self.radius / 2, right - self.radius / 2)
        return x, self.axis + self.radius * self.rng.uniform(-0.65, 0.65)

    def create_blob(self, center: tuple[float, float], radius: float) -> Field:
        """Return the coverage of a disc with an irregular outline."""
        noisy_radius = radius * (1 + 0.2 * create_texture(self.rng, self.x.shape, max(radius, 2)))
        return to_coverage(noisy_radius - np.hypot(self.x - center[0], self.y - center[1]))

    def render_frame(self) -> Image:
        """Return the shaded cigarette on its drum, as a BGR frame with sensor noise."""
        off_axis = np.abs(self.y - self.axis)
        roundness = 0.55 + 0.45 * np.sqrt(1 - (off_axis / self.radius).clip(0, 1) ** 2)
        rng, shape = self.rng, self.x.shape
        light = rng.uniform(195, 230) * roundness + 2 * create_texture(rng, shape, 3)
        ends = np.minimum(self.x - self.start, self.end - self.x)
        coverage = to_coverage(np.minimum(self.radius - off_axis, ends))[..., None]
        drum = (rng.uniform(20, 35) + 2 * create_texture(rng, shape, 40))[..., None]
        return add_sensor_noise(rng, drum + coverage * (self.colors * light[..., None] - drum))


def draw_misaligned_wrap(part: Cigarette) -> None:
    """Draw a step in the tipping paper's edge, where its two ends meet."""
    seam = part.axis + part.radius * part.rng.uniform(-0.4, 0.4)
    side = to_coverage((part.y - seam) * part.rng.choice([-1, 1]))
    step = to_coverage(part.joint + part.radius * part.rng.uniform(0.2, 0.6) - part.x)
    part.paint(side * step * to_coverage(part.x - part.joint + 1), _TIPPING_BGR)


def draw_wrinkle(part: Cigarette) -> None:
    """Draw creases across the rod, each shaded on one side and lit on the other."""
    x, y = part.sample_point(part.joint, part.end - part.radius)
    for _ in range(part.rng.integers(2, 5)):
        line = x + part.radius * part.rng.uniform(0, 0.8) + part.rng.normal(0, 0.4) * (part.y - y)
        offset = (part.x - line) / (0.05 * part.radius)
        crease = offset * np.exp(-(offset**2) / 2 - ((part.y - y) / (0.7 * part.radius)) ** 2)
        part.colors *= 1 + part.rng.uniform(0.15, 0.35) * crease[..., None]


def draw_filter_spot(part: Cigarette) -> None:
    """Draw a stain on the filter."""
    _draw_stain(part, part.sample_point(part.start, part.joint))


def draw_rod_spot(part: Cigarette) -> None:
    """Draw a stain on the rod."""
    _draw_stain(part, part.sample_point(part.joint, part.end))


def draw_rod_puncture(part: Cigarette) -> None:
    """Draw a hole that shows the tobacco, inside a rim of torn paper."""
    center = part.sample_point(part.joint, part.end)
    radius = part.radius * part.rng.uniform(0.08, 0.2)
    part.paint(part.create_blob(center, 1.5 * radius), (1.1, 1.1, 1.1))
    part.paint(part.create_blob(center, radius), _TOBACCO_BGR)


def _draw_stain(part: Cigarette, center: tuple[float, float]) -> None:
    stain = part.create_blob(center, part.radius * part.rng.uniform(0.08, 0.22))
    absorbed = part.rng.uniform(0.25, 0.55) * np.array([1.0, 0.85, 0.75], np.float32)
    part.colors *= 1 - stain[..., None] * absorbed


PAINTERS: dict[str, Callable[[Cigarette], None]] = {
    "normal": lambda _: None,
    "misaligned_wrap": draw_misaligned_wrap,
    "wrinkle": draw_wrinkle,
    "filter_spot": draw_filter_spot,
    "rod_spot": draw_rod_spot,
    "rod_puncture": draw_rod_puncture,
}
CLASS_NAMES = tuple(PAINTERS)


def render_cigarette(rng: Generator, size_wh: tuple[int, int], class_id: int) -> Image:
    """Return a BGR frame of a cigarette of class `CLASS_NAMES[class_id]`."""
    part = Cigarette(rng, size_wh)
    PAINTERS[CLASS_NAMES[class_id]](part)
    return part.render_frame()
