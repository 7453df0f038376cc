"""Checks that a station's camera delivers the frame format that a bundle was validated on."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from edge.bundle.directory import Bundle
from edge.bundle.manifest import Manifest
from edge.bundle.store_state import is_store, read_state
from edge.cameras.protocol import FrameFormat
from edge.core.errors import InputError
from edge.linescan.pellets import PelletScanner
from edge.linescan.scanner import Scanner
from edge.linescan.strip import StripScanner
from edge.quality.input_limits import InputLimits, measure_chroma
from edge.station.config import StationConfig


def create_scanner(config: StationConfig, manifest: Manifest) -> Scanner | None:
    """Return the station's line scanner, or None for an area camera."""
    if config.strip:
        return StripScanner(config.name, config.strip, manifest)
    return PelletScanner(config.name, config.pellets, manifest) if config.pellets else None


def check_camera(config: StationConfig, formats: Iterable[FrameFormat], bundle: Bundle) -> None:
    """Raise InputError if no frame of any of `formats` could pass. Other frames are rejected."""
    scanner, mismatches = create_scanner(config, bundle.manifest), []
    if not (scanner or bundle.manifest.input_limits):
        return
    for frame_format in formats:
        if not (mismatch := find_mismatch(frame_format, bundle.manifest.input_limits, scanner)):
            return
        mismatches.append(mismatch)
    if mismatches:
        raise InputError(
            f"{config.name}: the camera does not match bundle {bundle.directory}: {mismatches[0]}"
        )


def check_recipe(config: StationConfig, formats: Iterable[FrameFormat], path: Path) -> None:
    """Run `check_camera` for a bundle that is not in use yet.

    A bundle that is unreadable or on probation must not block the other recipes: it fails, or
    falls back, when the PLC selects it.
    """
    bundle = None
    with suppress(InputError, OSError):
        if not (is_store(path) and read_state(path).on_probation):
            bundle = Bundle.open(path)
    if bundle:
        check_camera(config, formats, bundle)


def find_mismatch(
    frame_format: FrameFormat, limits: InputLimits | None, scanner: Scanner | None
) -> str | None:
    """Describe why frames of `frame_format` cannot pass, and the remedy, or return None."""
    size_wh, color_mode, sample = frame_format
    source, remedy = "", "set the camera's `region` or size to match"
    if scanner:
        if problem := scanner.find_block_problem(size_wh):
            return problem
        source = "its {}x{} blocks are cut to ".format(*size_wh)
        size_wh, remedy = scanner.get_input_wh(size_wh), scanner.input_size_remedy
    if not limits:
        return None
    if violation := limits.find_size_violation(size_wh):
        return f"{source}{violation}; {remedy}, or build the bundle from images of that size"
    if sample is not None:
        violation = limits.find_color_violation(measure_chroma(sample))
    elif {color_mode, limits.color_mode} == {"color", "gray"}:
        violation = f"{color_mode} frame, expected {limits.color_mode}"
    return violation and (
        f"{violation}; set the camera's pixel format to match, or build the bundle from this "
        "camera's images"
    )
