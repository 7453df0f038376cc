"""Saves a camera's frames losslessly for labeling, and measures them for focusing."""

import itertools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge.cameras.protocol import Camera
from edge.core.errors import CheckError
from edge.io.atomic import write_file
from edge.io.images import encode_png
from edge.io.text import format_path
from edge.quality.image_quality import compute_image_statistics

log = logging.getLogger(__name__)


class CapturedFrame(NamedTuple):
    """One frame's file and statistics. The field names are the JSON keys of `capture`."""

    path: str | None
    focus: float  # higher is sharper; compare it only between frames of one scene
    brightness: float
    clipped: float  # fraction of pixels


def capture_frames(
    camera: Camera, directory: Path | None, timeout_s: float
) -> Iterator[CapturedFrame]:
    """Yield frames indefinitely, saving each under an unused number if `directory` is given.

    Raises CheckError if no complete frame arrives for `timeout_s`.
    """
    names = (f"{number:06}.png" for number in itertools.count(1))
    camera.restart()
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        if (frame := camera.grab(0.1)) is None:
            continue
        if frame.image is None:
            log.warning("trigger %d: %s", frame.trigger_count, frame.fault)
            continue
        path = None
        if directory:
            path = next(directory / name for name in names if not (directory / name).exists())
            write_file(path, encode_png(frame.image))
        statistics = compute_image_statistics(np.atleast_3d(frame.image))
        yield CapturedFrame(
            format_path(path) if path else None,
            statistics.sharpness,
            statistics.brightness,
            statistics.clipped,
        )
        deadline = time.monotonic() + timeout_s
    raise CheckError(
        f"no whole frame came in {timeout_s:g} s; trigger the camera, or try --free-run"
    )
