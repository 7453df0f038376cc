"""Renders plastic pellets on a belt, as the consecutive grayscale blocks of a line-scan camera."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from calib.synthetic.paint import Field, add_sensor_noise, create_texture, to_coverage
from edge.core.array_types import Image
from edge.regions.pellets import crop_pellet, find_outlines

CLASS_NAMES = ("good", "spotted")
BLOCK_WH = (8192, 512)
BELT_LEVEL = 60
CONTRAST_LEVELS = 30  # the default of `[station.pellets]`
AXIS_PX = (50, 90)
SPOT_PX = (3, 10)
GAP_PX = 16  # separates two outlines on the segmenter's coarse grid
PER_MEGAPIXEL = 12.0
_MARGIN_PX = AXIS_PX[1] // 2 + 2  # maximum distance of a drawn pixel from its pellet's center


@dataclass(frozen=True)
class Pellet:
    """The ground truth of one pellet. `block` indexes the block that contains its center."""

    block: int
    centre_xy: tuple[int, int]  # in that block
    axes_px: tuple[float, float]  # full lengths of the major and minor axes
    angle_deg: float  # of the major axis, clockwise from a row
    spot_count: int
    spot_diameters_px: tuple[float, ...]


def generate_belt_blocks(
    block_count: int,
    size_wh: tuple[int, int] = BLOCK_WH,
    defect_fraction: float = 0.7,
    seed: int | list[int] = 0,
    per_megapixel: float = PER_MEGAPIXEL,
) -> Iterator[tuple[Image, list[Pellet]]]:
    """Yield each block with its pellets, of which `defect_fraction` are spotted.

    `per_megapixel` counts placement attempts. No pellet crosses the belt's first or last row, so a
    replay can loop.
    """
    rng = np.random.default_rng(seed)
    width, height = size_wh
    streaks = BELT_LEVEL + rng.standard_normal(width, dtype=np.float32)  # per-column offset
    nearby: list[tuple[Pellet, Field, Field]] = []
    for block in range(-1, block_count):
        nearby = [entry for entry in nearby if entry[0].block >= block - 1]
        # Generate one block ahead, since its pellets can extend into this block.
        if block + 1 < block_count:
            rows = (_MARGIN_PX * (block < 0), height - _MARGIN_PX * (block + 2 == block_count))
            for _ in range(round(per_megapixel * width * height / 1e6) or 1):
                pellet = _sample_pellet(rng, block + 1, width, rows, defect_fraction)
                if all(_are_separated(pellet, other, height) for other, _, _ in nearby):
                    nearby.append((pellet, *_render_pellet(rng, pellet)))
        if block >= 0:
            pixels = np.tile(streaks, (height, 1))
            for pellet, coverage, levels in nearby:
                x, y = pellet.centre_xy
                _composite_pellet(pixels, x, y + (pellet.block - block) * height, coverage, levels)
            block_pellets = [pellet for pellet, _, _ in nearby if pellet.block == block]
            yield add_sensor_noise(rng, pixels), block_pellets


def generate_pellet_crops(seed: list[int], spotted: bool) -> Iterator[Image]:
    """Yield pellets of one class indefinitely, segmented and cropped by the runtime's own code."""
    for index in itertools.count():
        # 80 pellets per megapixel, so that neighbors appear in the corners of the crops.
        ((block, _),) = generate_belt_blocks(1, (1024, 512), float(spotted), [*seed, index], 80)
        for outline in find_outlines(block, BELT_LEVEL, CONTRAST_LEVELS):
            yield crop_pellet(block, outline)


def _sample_pellet(
    rng: Generator, block: int, width: int, rows: tuple[int, int], defect_fraction: float
) -> Pellet:
    major = rng.uniform(*AXIS_PX)
    minor = rng.uniform(max(AXIS_PX[0], 0.7 * major), major)
    spot_count = int(rng.choice([1, 1, 1, 2, 2, 3])) if rng.random() < defect_fraction else 0
    return Pellet(
        block=block,
        centre_xy=(int(rng.integers(_MARGIN_PX, width - _MARGIN_PX)), int(rng.integers(*rows))),
        axes_px=(round(major, 1), round(minor, 1)),
        angle_deg=round(rng.uniform(0, 180), 1),
        spot_count=spot_count,
        spot_diameters_px=tuple(rng.uniform(*SPOT_PX, spot_count).round(1).tolist()),
    )


def _are_separated(pellet: Pellet, other: Pellet, block_rows: int) -> bool:
    dx, dy = np.subtract(pellet.centre_xy, other.centre_xy)
    distance = np.hypot(dx, dy + (pellet.block - other.block) * block_rows)
    return bool(distance >= (pellet.axes_px[0] + other.axes_px[0]) / 2 + GAP_PX)


def _render_pellet(rng: Generator, pellet: Pellet) -> tuple[Field, Field]:
    """Return the coverage and gray levels of a square patch around the pellet's center."""
    y, x = np.mgrid[-_MARGIN_PX : _MARGIN_PX + 1, -_MARGIN_PX : _MARGIN_PX + 1].astype(np.float32)
    angle = np.deg2rad(pellet.angle_deg)
    u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    major_radius, minor_radius = np.divide(pellet.axes_px, 2)
    radial_distance = np.hypot(u / major_radius, v / minor_radius)
    levels = rng.uniform(175, 215) * (1 - 0.22 * radial_distance.clip(0, 1) ** 3)
    levels += 3 * create_texture(rng, x.shape, 12) + 2 * create_texture(rng, x.shape, 3)
    # Good pellets also have the lamp's highlight and a dimple from the cutter.
    for strength, radius in ((rng.uniform(0, 35), 7), (-rng.uniform(0, 20), 9)):
        center_x, center_y = rng.uniform(-0.5, 0.5, 2) * minor_radius
        levels += strength * np.exp(-((x - center_x) ** 2 + (y - center_y) ** 2) / radius**2)
    bearing = rng.uniform(0, 2 * np.pi)
    for diameter in pellet.spot_diameters_px:
        bearing += 2 * np.pi / pellet.spot_count  # separated, so that spots can be counted
        offset = rng.uniform(0.45 if pellet.spot_count > 1 else 0, 0.7)
        distance = np.hypot(
            u - offset * major_radius * np.cos(bearing),
            v - offset * minor_radius * np.sin(bearing),
        )
        levels *= 1 - rng.uniform(0.35, 0.85) * to_coverage(diameter / 2 - distance)
    blurred = cv2.GaussianBlur(levels.astype(np.float32), (3, 3), 0.5)
    return to_coverage((1 - radial_distance) * minor_radius), np.asarray(blurred, np.float32)


def _composite_pellet(pixels: Field, x: int, y: int, coverage: Field, levels: Field) -> None:
    top = y - _MARGIN_PX
    first, last = max(top, 0), min(y + _MARGIN_PX + 1, len(pixels))
    if first < last:
        rows = slice(first - top, last - top)
        background = pixels[first:last, x - _MARGIN_PX : x + _MARGIN_PX + 1]
        background += coverage[rows] * (levels[rows] - background)
