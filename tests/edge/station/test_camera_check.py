"""A station compares its camera with each bundle's input limits, and times the camera's frames."""

import json
import threading
import time

import cv2
import numpy as np
import pytest

from edge import Inspector
from edge.bundle.directory import Bundle
from edge.bundle.store import BundleStore
from edge.cameras.protocol import FrameFormat
from edge.cameras.simulated import SimulatedCamera
from edge.diagnostics.rate_check import check_line
from edge.io.images import encode_png
from edge.plc.modbus.registers import CommandAddress
from edge.plc.snapshot import RecipeState, WarningFlags
from edge.quality.input_limits import InputLimits, SizeRange
from edge.station.config import load_line_config
from tests.support.commands import run_flawgate_edge
from tests.support.line import get_good_bits, stop_and_get_counts, wait_until
from tests.support.tiny_bundle import write_tiny_bundle

TIMING = {"parts_per_s": 1, "gate_distance": 40, "deadline_ms": 5000}
STRIP = {"strip": {"mm_per_px": 1, "overlap_px": 4}}
PELLETS = {"pellets": {"mm_per_px": 1, "background": 200}}


def draw_frame(width=64, height=48, is_color=True):
    gray = np.random.default_rng(0).integers(197, 204, (height, width), np.uint8)
    return np.dstack([gray - 20, gray, gray + 20]) if is_color else gray


def write_bundle(line, size_wh=(64, 48), color_mode="color", limit=100):
    limits = InputLimits([SizeRange.from_sizes([size_wh])], color_mode, size_wh)
    return write_tiny_bundle(
        line.directory / f"{size_wh} {color_mode} {limit}", limit, input_limits=limits
    )


def write_frames(line, *frames):
    for index, frame in enumerate(frames):
        (line.images / f"{index}.png").write_bytes(encode_png(frame))


@pytest.fixture
def line(line, tmp_path):
    line.bundle, line.images = write_bundle(line), tmp_path / "frames"
    line.images.mkdir()
    line.open_pseudo_terminal()
    return line


@pytest.mark.parametrize(
    ("frame", "camera", "options", "message"),
    [
        (draw_frame(640, 480), "simulated", [], "frame size 640x480, expected width 51 to 80"),
        (draw_frame(64, 24), "replay", ["--check"], "frame size 64x24, expected"),
        (draw_frame(), "cropped", [], "frame size 32x48, expected"),
        (draw_frame(is_color=False), "replay", [], "gray frame, expected color"),
        (np.dstack([draw_frame(is_color=False)] * 3), "simulated", ["--check"], "gray frame"),
    ],
    ids=["large", "top half", "region", "gray", "gray in three channels"],
)
def test_mismatched_camera_is_refused_at_start(line, frame, camera, options, message):
    write_frames(line, frame, frame)
    region = {"region": [0, 0, 32, 48]} if camera == "cropped" else {}
    station = (
        line.create_simulated_station()
        if camera == "simulated"
        else line.create_replay_station(**region)
    )
    path = line.write_config(station, **TIMING)
    error = run_flawgate_edge("run", path, *options, status=2, timeout=20).stderr
    assert message in error and "or build the bundle from" in error


def test_mismatched_recipe_is_refused_at_start(line):
    write_frames(line, draw_frame())
    other = write_bundle(line, color_mode="gray")
    path = line.write_config(
        line.create_simulated_station(), recipe=[{"number": 2, "bundles": [str(other)]}]
    )
    error = run_flawgate_edge("run", path, status=2, timeout=20).stderr
    assert f"{other}: color frame, expected gray" in error


@pytest.mark.parametrize("camera", ["replay", "simulated"])
def test_mismatched_files_among_matching_ones_are_rejected(line, camera):
    write_frames(line, draw_frame(640, 480), draw_frame(is_color=False), draw_frame())
    line.start(getattr(line, f"create_{camera}_station")())
    line.synchronize()
    line.trigger(3 * (camera == "simulated"))
    assert get_good_bits(line.wait_for_part(3), 3) == [False, False, True]


@pytest.mark.parametrize("scan", [{}, {"strip": {"mm_per_px": 1, "overlap_px": 16}}])
def test_mismatched_update_fails_and_keeps_previous_bundle(line, scan):
    write_frames(line, draw_frame())
    store, previous_sha256 = BundleStore(line.directory / "store"), Bundle.open(line.bundle).sha256
    store.update(line.bundle, Bundle.open, "engineer", "test")
    line.bundle = store.directory
    line.start(line.create_simulated_station(**scan))
    checksum = line.synchronize().checksum
    store.update(write_bundle(line, (24, 24)), Bundle.open, "engineer", "test")
    line.wait_for_snapshot(lambda snapshot: snapshot.warnings & WarningFlags.UPDATE_FAILED)
    line.trigger(3)
    snapshot = line.wait_for_part(3 - len(scan))
    assert (snapshot.checksum, snapshot.good & 1) == (checksum, 1)
    assert wait_until(lambda: store.get_state().current == previous_sha256)
    assert ("overlap_px" if scan else "frame size 64x48") in store.get_state().change.reason
    stop_and_get_counts(line.station)


def test_recipe_that_mismatches_after_start_fails_when_selected(line):
    write_frames(line, draw_frame())
    line.start(line.create_simulated_station(), recipe=[{"number": 2, "bundles": ["later"]}])
    write_bundle(line, (320, 240)).rename(line.directory / "later")
    wait_until(lambda: line.master.write(CommandAddress.RECIPE, [2]))
    wait_until(lambda: line.master.poll().recipe_state is RecipeState.FAILED)


def test_mismatched_update_of_an_idle_recipe_does_not_prevent_a_start(line):
    write_frames(line, draw_frame())
    store = BundleStore(line.directory / "store")
    for bundle in (line.bundle, write_bundle(line, (320, 240))):
        store.update(bundle, Bundle.open, "engineer", "test")
    line.start(line.create_simulated_station(), recipe=[{"number": 2, "bundles": ["store"]}])
    line.synchronize(recipe=2)
    line.trigger()
    assert line.wait_for_part(1).good and store.get_state().failed


@pytest.mark.parametrize(("scan", "size_wh"), [(STRIP, (100, 60)), (PELLETS, (50, 50))])
def test_line_scan_is_checked_by_its_tiles_or_crops(line, scan, size_wh):
    blocks = [draw_frame(1000, 256, is_color=False) for _ in range(5)]
    for block, level in zip(blocks, (255, 255, 20, 255, 255), strict=True):
        block[90:170, 400:490] = level
        block[90:170:4] -= 3
    write_frames(line, *blocks)
    line.bundle = write_bundle(line, size_wh, "gray", limit=150)
    line.start(line.create_simulated_station(**scan))
    line.synchronize()
    line.trigger(5)
    assert get_good_bits(line.wait_for_part(4), 3) == [True, False, True]
    assert stop_and_get_counts(line.station)["reasons"]["defect"] == 1


@pytest.mark.parametrize(
    ("scan", "rows", "message"),
    [
        (STRIP, 20, "1000x20 blocks are cut to frame size 64x24, expected"),
        ({"strip": STRIP["strip"] | {"tile_px": 200}}, 256, "set `tile_px`"),
        (PELLETS, 256, "1000x256 blocks are cut to frame size 50x50, expected"),
        (PELLETS, 100, "its blocks have 100 lines"),
    ],
)
def test_line_scan_with_mismatched_tiles_or_crops_is_refused(line, scan, rows, message):
    write_frames(line, draw_frame(1000, rows))
    path = line.write_config(line.create_simulated_station(**scan))
    assert message in run_flawgate_edge("run", path, status=2, timeout=20).stderr


@pytest.fixture
def inspected_shapes(monkeypatch):
    """Record the image shapes of each call of `inspect_batch`."""
    calls, inspect_batch = [], Inspector.inspect_batch

    def record_shapes(inspector, images, **options):
        calls.append([image.shape for image in images])
        return inspect_batch(inspector, images, **options)

    monkeypatch.setattr(Inspector, "inspect_batch", record_shapes)
    return calls


@pytest.mark.parametrize("has_files", [True, False])
@pytest.mark.parametrize(
    ("scan", "is_color", "input_shape", "input_count", "description"),
    [
        ({}, True, (256, 640, 3), 1, "640x256 color frame"),
        ({}, False, (256, 640), 1, "640x256 gray frame"),
        (STRIP, False, (128, 128), 18, "640x256 gray block of 18 tiles"),
        (PELLETS, False, (50, 50), 2, "640x256 gray block of 2 pellets"),
    ],
)
def test_check_times_frames_of_the_cameras_format(
    line, monkeypatch, inspected_shapes, has_files, scan, is_color, input_shape, input_count,
    description,
):  # fmt: skip
    frame, color_mode = draw_frame(640, 256, is_color), "color" if is_color else "gray"
    for column in (100, 400):
        cv2.circle(frame, (column, 100), 30, (255,) * 3, -1)
    write_frames(line, frame)
    if not has_files:
        formats = [FrameFormat((640, 256), color_mode)]
        monkeypatch.setattr(SimulatedCamera, "get_frame_formats", lambda _: iter(formats))
    line.bundle = write_bundle(line, input_shape[1::-1], color_mode)
    findings = check_line(
        load_line_config(line.write_config(line.create_simulated_station(**scan), **TIMING))
    )
    assert inspected_shapes[-1] == [input_shape] * input_count
    assert description + " (synthetic)" * (not has_files) + ";" in findings[1].detail


def test_check_fails_cameras_that_keep_the_rate_only_one_at_a_time(line, monkeypatch):
    accelerator = threading.Semaphore()

    def inspect_slowly(*_):
        with accelerator:
            time.sleep(0.02)
        time.sleep(0.001)  # lets another camera's thread acquire it
        return [None]

    write_frames(line, draw_frame())
    monkeypatch.setattr(Inspector, "inspect_batch", inspect_slowly)
    path = line.write_config(
        *map(line.create_simulated_station, "abc"), **TIMING | {"parts_per_s": 25}
    )
    assert [finding.ok for finding in check_line(load_line_config(path))[1:4]] == [False] * 3


def test_check_fails_a_strip_whose_blocks_take_too_long(line):
    write_frames(line, draw_frame(2048, 128))
    line.bundle = write_bundle(line, (64, 64))
    path = line.write_config(
        line.create_simulated_station(**STRIP), **TIMING | {"parts_per_s": 1000}
    )
    finding = json.loads(run_flawgate_edge("run", path, "--check", "--json", status=1).stdout)[1]
    assert not finding["ok"] and "2048x128 color block of 105 tiles" in finding["detail"]
