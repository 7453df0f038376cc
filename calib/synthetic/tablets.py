"""Renders a round tablet on its track under a ring light, with defects and harmless distractors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from calib.synthetic.paint import Field, add_sensor_noise, apply_tint, create_texture, to_coverage

type Mask = NDArray[np.bool_]
type Points = NDArray[np.float64]  # (x, y) along the last axis

FRAME_WH = (256, 256)
CHAMFER_START = 0.88  # fraction of the radius at which the flat face ends
BOX_MARGIN_PX = 2
CRACK_DEPTH_LEVELS = (15, 40)


@dataclass(frozen=True)
class Tablet:
    """A rendered frame and its labels. Distractors resemble defects, but have no box."""

    image: NDArray[np.uint8]
    boxes_xyxy: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    distractors: tuple[str, ...]


class Scene:
    """A noise-free BGR frame of a defect-free tablet, on which the painters draw."""

    def __init__(self, rng: Generator, size_wh: tuple[int, int]) -> None:
        self.rng = rng
        width, height = size_wh
        short_side = min(size_wh)
        self.radius = short_side * rng.uniform(0.38, 0.42)
        self.center = np.array(size_wh) / 2 + rng.uniform(-0.04, 0.04, 2) * short_side
        self.x = np.arange(width, dtype=np.float32)[None, :]
        self.y = np.arange(height, dtype=np.float32)[:, None]
        self.radial_distance = self.get_distances(self.center) / np.float32(self.radius)  # in radii
        self.coverage = to_coverage((1 - self.radial_distance) * self.radius)
        self.track = self._render_track()
        self.pixels = self.track + self.coverage[..., None] * (self._render_face() - self.track)

    def get_distances(self, point: Points) -> Field:
        """Return each pixel's distance to `point`, in pixels."""
        dx, dy = self.x - float(point[0]), self.y - float(point[1])
        # Equals `np.hypot`, in a third of its time.
        squares = np.square(dx, dtype=float) + np.square(dy, dtype=float)
        return np.sqrt(squares, out=squares).astype(np.float32)

    def sample_point(self, distance: float) -> Points:
        """Return a random point that is `distance` radii from the center."""
        angle = self.rng.uniform(0, 2 * np.pi)
        return self.center + self.radius * distance * _to_unit_vector(angle)

    def sample_face_point(self, max_distance: float) -> Points:
        """Return a uniformly distributed point within `max_distance` radii of the center."""
        return self.sample_point(max_distance * np.sqrt(self.rng.random()))

    def create_texture(self, cell_px: float) -> Field:
        """Return frame-sized smooth noise, with features `cell_px` pixels wide."""
        return create_texture(self.rng, self.radial_distance.shape, cell_px)

    def create_blob(self, center: Points, radius: float, edge_px: float = 1.0) -> Field:
        """Return the coverage, 0 to 1, of an irregular disc whose edge is `edge_px` wide."""
        noisy_radius = radius * (1 + 0.15 * self.create_texture(max(radius, 2)).clip(-1.5, 1.5))
        return to_coverage((noisy_radius - self.get_distances(center)) / edge_px)

    def create_line(self, points: Points) -> Mask:
        """Return the mask of a polyline through `points`, one pixel wide."""
        mask = np.zeros(self.radial_distance.shape, np.uint8)
        cv2.polylines(mask, [points.round().astype(np.int32)], False, (1,))
        return mask.astype(bool)

    def brighten(self, levels: NDArray[np.floating]) -> None:
        """Add `levels` to every channel."""
        self.pixels += levels[..., None]

    def _render_track(self) -> Field:
        streaks = self.rng.standard_normal(self.y.shape, dtype=np.float32)
        gray = self.rng.uniform(32, 52) + 2 * streaks + 2 * self.create_texture(self.radius / 3)
        return apply_tint(gray, np.array([1.06, 1.0, 0.96], np.float32))

    def _render_face(self) -> Field:
        slope_x, slope_y = (self.rng.uniform(-0.04, 0.04, 2) / self.radius).tolist()
        center_x, center_y = self.center.tolist()
        light = 1 + slope_x * (self.x - center_x) + slope_y * (self.y - center_y)
        chamfer = ((self.radial_distance - CHAMFER_START) / (1 - CHAMFER_START)).clip(0, 1)
        grain = 2 * self.create_texture(2) + 1.5 * self.create_texture(self.radius / 5)
        gray = self.rng.uniform(170, 205) * light * (1 - 0.25 * np.sqrt(chamfer)) + grain
        tint = np.array([0.96, 1.0, 1.01]) + self.rng.uniform(-0.01, 0.01, 3)
        return apply_tint(gray, tint.astype(np.float32))


def _to_unit_vector(angle: float) -> Points:
    return np.array([np.cos(angle), np.sin(angle)])


def draw_chipped_edge(scene: Scene) -> Mask:
    """Draw a notch in the outline, surrounded by rough, darker core material."""
    center, radius = scene.sample_point(1.0), scene.radius * scene.rng.uniform(0.10, 0.20)
    broken = scene.create_blob(center, radius) * scene.coverage
    scene.brighten(broken * (8 * scene.create_texture(2) - 35))
    missing = scene.create_blob(center, radius * 0.7) * scene.coverage
    scene.pixels += missing[..., None] * (scene.track - scene.pixels)
    return broken > 0.5


def draw_crack(scene: Scene) -> Mask:
    """Draw a random polyline, 1-2 px wide at any frame size, slightly darker than the face."""
    rng, segment_count = scene.rng, 8
    heading = rng.uniform(0, 2 * np.pi)
    angles = heading + rng.normal(0, 0.3, segment_count)
    steps = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    path = np.vstack([[0, 0], steps.cumsum(axis=0)]) * rng.uniform(0.3, 0.7) / segment_count
    path -= path.mean(axis=0)
    max_distance = CHAMFER_START - 0.03 - np.linalg.norm(path, axis=1).max()
    line = scene.create_line(scene.sample_face_point(max_distance) + path * scene.radius)
    if rng.random() < 0.5:
        axis = 0 if abs(np.cos(heading)) > abs(np.sin(heading)) else 1
        line |= np.roll(line, 1, axis=axis)
    scene.brighten(line * -rng.uniform(*CRACK_DEPTH_LEVELS))
    return line


def draw_spot(scene: Scene) -> Mask:
    """Draw a speck of dark foreign matter."""
    center = scene.sample_face_point(0.78)
    speck = scene.create_blob(center, scene.radius * scene.rng.uniform(0.02, 0.055))
    absorbed = scene.rng.uniform(0.3, 0.7) * np.array([1.0, 0.95, scene.rng.uniform(0.7, 1.0)])
    scene.pixels *= 1 - apply_tint(speck, absorbed)
    return speck > 0.3


def draw_pitted_surface(scene: Scene) -> Mask:
    """Draw a patch of small craters, each shaded on one side and lit on the other."""
    rng, center = scene.rng, scene.sample_face_point(0.6)
    spread = scene.radius * rng.uniform(0.10, 0.20)
    pits = np.zeros_like(scene.radial_distance)
    for _ in range(rng.integers(8, 18)):
        pit = center + spread * np.sqrt(rng.random()) * _to_unit_vector(rng.uniform(0, 2 * np.pi))
        radius = scene.radius * rng.uniform(0.010, 0.022)
        pits = np.maximum(pits, to_coverage(radius - scene.get_distances(pit)))
    scene.brighten(rng.uniform(25, 45) * (0.4 * np.roll(pits, (1, 1), axis=(0, 1)) - pits))
    return pits > 0.3


def draw_color_shift(scene: Scene) -> Mask:
    """Draw a yellow or pink stain with a soft border."""
    rng, radius = scene.rng, scene.radius * scene.rng.uniform(0.14, 0.28)
    stain = scene.create_blob(scene.sample_face_point(0.55), radius, radius / 3) * scene.coverage
    absorbed = rng.uniform(0.10, 0.22) * np.array([1.0, rng.uniform(0.1, 0.9), 0.0])
    scene.pixels *= 1 - apply_tint(stain, absorbed)
    return stain > 0.3


def draw_glare(scene: Scene) -> None:
    """Draw the lamp's reflection in the chamfer."""
    distances = scene.get_distances(scene.sample_point(0.94))
    tangential = distances / (scene.radius * scene.rng.uniform(0.1, 0.3))
    radial = (scene.radial_distance - 0.94) / 0.035
    scene.brighten(scene.rng.uniform(50, 110) * np.exp(-(tangential**2) - radial**2))


def draw_powder(scene: Scene) -> None:
    """Draw loose, bright dust on the tablet or the track."""
    cloud = scene.get_distances(scene.sample_face_point(1.2)) / (scene.radius * 0.25)
    grains = scene.rng.random(cloud.shape) < 0.08 * np.exp(-(cloud**2))
    dust = cv2.GaussianBlur(grains.astype(np.float32), (3, 3), 0.7) * scene.rng.uniform(1.5, 2.5)
    scene.pixels += dust.clip(0, 1)[..., None] * (235 - scene.pixels)


def draw_track_scratch(scene: Scene) -> None:
    """Draw a line on the track that is as thin as a crack."""
    middle = scene.sample_point(scene.rng.uniform(1.05, 1.3))
    half = scene.radius * scene.rng.uniform(0.3, 1.0) * _to_unit_vector(scene.rng.normal(0, 0.5))
    line = scene.create_line(np.stack([middle - half, middle + half]))
    scene.brighten(line * (1 - scene.coverage) * scene.rng.choice([-20, 25, 50]))


def draw_face_glare(scene: Scene) -> None:
    """Draw the reflection of a misaligned lamp's LEDs: bright dots in a soft patch."""
    center, radius = scene.sample_face_point(0.6), scene.radius * scene.rng.uniform(0.12, 0.22)
    patch = np.exp(-((scene.get_distances(center) / radius) ** 2))
    scene.brighten(scene.rng.uniform(30, 60) * patch * (0.4 + scene.create_texture(3).clip(0, 1.5)))


# Each defect painter returns the mask of the pixels that its box must enclose.
DEFECT_PAINTERS: dict[str, Callable[[Scene], Mask]] = {
    "chipped_edge": draw_chipped_edge,
    "crack": draw_crack,
    "spot": draw_spot,
    "pitted_surface": draw_pitted_surface,
    "colour_shift": draw_color_shift,
}
DISTRACTOR_PAINTERS = {
    "glare": draw_glare,
    "powder": draw_powder,
    "track_scratch": draw_track_scratch,
}
CLASS_NAMES = tuple(DEFECT_PAINTERS)


def render_tablet(
    rng: Generator, size_wh: tuple[int, int], class_ids: Sequence[int] = (), has_glare: bool = False
) -> Tablet:
    """Render one tablet with the defects `class_ids`, and face glare if `has_glare`.

    Each distractor appears with probability 1/3.
    """
    scene = Scene(rng, size_wh)
    distractors = tuple(name for name in DISTRACTOR_PAINTERS if rng.random() < 1 / 3)
    for name in distractors:
        DISTRACTOR_PAINTERS[name](scene)
    if has_glare:
        draw_face_glare(scene)
    boxes = [_compute_box(DEFECT_PAINTERS[CLASS_NAMES[index]](scene)) for index in class_ids]
    return Tablet(
        image=add_sensor_noise(rng, scene.pixels),
        boxes_xyxy=np.array(boxes, np.float32).reshape(-1, 4).clip(0, size_wh * 2, dtype="f4"),
        class_ids=np.array(class_ids, np.int64),
        distractors=distractors,
    )


def _compute_box(mask: Mask) -> tuple[int, int, int, int]:
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    margin = BOX_MARGIN_PX
    return left - margin, top - margin, left + width + margin, top + height + margin
