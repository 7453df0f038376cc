"""Drawing primitives that all simulated parts share."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type Field = NDArray[np.float32]  # one value per pixel

SENSOR_NOISE_LEVELS = 2.0
_BAND_ROWS = 32  # small enough to stay in the CPU cache


def create_texture(rng: Generator, shape: tuple[int, ...], cell_px: float) -> Field:
    """Return smooth noise of about unit variance, with features `cell_px` pixels wide."""
    height, width = shape
    cells = (int(height / cell_px) + 2, int(width / cell_px) + 2)
    coarse = rng.standard_normal(cells, dtype=np.float32)
    return np.asarray(cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC))


def to_coverage(inside_px: NDArray[np.floating]) -> Field:
    """Return antialiased coverage, 0 to 1, from each pixel's distance inside an outline."""
    return (inside_px + 0.5).clip(0, 1).astype(np.float32, copy=False)


def apply_tint(gray: Field, bgr: NDArray[np.floating]) -> Field:
    """Return `gray * bgr` as HWC in planar storage, since numpy is slow along an axis of 3."""
    return np.moveaxis(bgr[:, None, None] * gray, 0, -1)


def add_sensor_noise(rng: Generator, pixels: Field) -> NDArray[np.uint8]:
    """Add Gaussian sensor noise to `pixels` and quantize them to uint8."""
    image = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), _BAND_ROWS):
        band = pixels[top : top + _BAND_ROWS]
        noise = rng.standard_normal(band.shape, dtype=np.float32)
        image[top : top + _BAND_ROWS] = (band + SENSOR_NOISE_LEVELS * noise).round().clip(0, 255)
    return image
