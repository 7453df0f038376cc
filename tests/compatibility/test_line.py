"""line.toml, the Modbus registers, the simulated camera's pipe, and the commands of a line."""

import json
import os
import struct
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.compatibility.conftest import (
    TIMEOUT_S,
    assert_json_keys,
    run_edge,
    start_command,
    start_station,
    stop_command,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("workspace")

# Register 57 is a function of these settings, so an edit here needs a new value from 24889b3.
DEFAULTS = """
[[station]]
bundle = "bundle-1"
camera = { kind = "replay", path = "frames", parts_per_s = 10 }

[plc]
port = "plc-port"
parity = "none"
"""
EVERY_KEY = """
deadline_ms = 10000
parts_per_s = 12.5
gate_distance = 40
warm_up_s = 0.1
alarm_after_rejects = 30
shadow = true

[[station]]
name = "top"
bundle = "bundle-1"
offset = 0
backend = "onnxruntime"
precision = "fp32"
threads = 1
camera = { kind = "simulated", path = "frames", wire = "top.wire", region = [0, 0, 128, 96] }

[[recipe]]
number = 2
bundles = ["bundle-2"]

[plc]
port = "plc-port"
baud = 57600
address = 7
parity = "none"
stop_bits = 2
local_echo = false
rs485 = false
scan_ms = 5
timeout_ms = 250

[records]
path = "new-records"
image_budget_mb = 50
pass_sample = 0.5
min_free_mb = 1
keep_parts = 100000
optics_every_days = 30
"""
SIMULATED = """
deadline_ms = 10000
parts_per_s = 10
gate_distance = 200
alarm_after_rejects = 2

[plc]
port = "plc-port"
parity = "none"
timeout_ms = 1000

[[station]]
bundle = "{bundle}"
backend = "onnxruntime"
threads = 1
camera = {{ kind = "simulated", path = "{images}", wire = "top.wire" }}
"""
AREA_SCAN = SIMULATED.format(bundle="bundle-2", images="frames")
STRIP = SIMULATED.format(bundle="bundle-1", images="blocks") + "[station.strip]\n"
PELLETS = SIMULATED.format(bundle="bundle-classifier", images="blocks") + "[station.pellets]\n"
SCAN_KEYS = 'mm_per_px = 0.25\nreport = "scan.jsonl"\n'
LIVE_CAMERAS = """
parts_per_s = 10
plc = { port = "plc-port", parity = "odd", local_echo = true, rs485 = true }
records = { path = "records" }

[[station]]
name = "aravis"
bundle = "bundle-1"
backend = "tensorrt"
precision = "fp16"

[station.camera]
kind = "aravis"
device = "never-opened"
region = [0, 0, 128, 96]
trigger = "Line1"
pixel_format = "Mono8"
exposure_us = 100
gain = 1.5
white_balance = [1.1, 1, 1.2]
features = ["ChunkModeActive=true"]
counter = "CounterValue"
counter_chunk = "ChunkCounterValue"
counter_bits = 16
count_bit_line = 2

[[station]]
name = "v4l2"
bundle = "bundle-1"
offset = 3
backend = "openvino"
precision = "int8"

[station.camera]
kind = "v4l2"
device = "never-opened"
size = [640, 480]
exposure_us = 100
gain = 1
white_balance_k = 5000
waive_count_bit = true

[[station]]
name = "gstreamer"
bundle = "bundle-1"
camera = { kind = "gstreamer", pipeline = "videotestsrc", waive_count_bit = true }
"""


def write_line(text):
    Path("test.toml").write_text(text)
    return "test.toml"


def write_blocks():
    """Each block has three parts of 56x56 pixels on a belt of level 30. Two are stained."""
    Path("blocks").mkdir()
    parts = np.vstack([cv2.imread(f"frames/{name}.png") for name in ("1-red", "5-blue", "0-good")])
    parts[:, np.arange(128) % 4 < 2] += 14  # brings a square tile's sharpness within the limits
    for index in range(4):
        cv2.imwrite(f"blocks/{index}.png", np.roll(parts, 2 * index, axis=1))


def test_line_toml_accepts_every_live_camera_key():
    # This command parses the whole file, and opens no camera.
    assert run_edge("users", "list", write_line(LIVE_CAMERAS)) == {"users": ["operator"]}


@pytest.mark.parametrize(
    ("line_text", "expected_checksum"),
    [
        pytest.param(DEFAULTS, 2096, id="defaults"),
        pytest.param(DEFAULTS.replace("10 }", "10, loop = true }"), 34606, id="loop"),
        pytest.param(STRIP + "mm_per_px = 0.25", 64377, id="strip defaults"),
        pytest.param(PELLETS + "mm_per_px = 0.25\nbackground = 30", 65498, id="pellets defaults"),
    ],
)
def test_checksum_register_keeps_released_value(line_text, expected_checksum):
    write_blocks()
    with start_station(write_line(line_text)) as plc:
        assert plc.wait_until_ready()[57] == expected_checksum


def test_recipe_lot_and_shadow_registers_with_every_key_set():
    with start_station(write_line(EVERY_KEY), slave_address=7) as plc:
        assert plc.read_registers(55, 1) == [0]
        checksums = []
        for recipe in (1, 2):
            assert plc.write_registers(107, recipe) == 0
            registers = plc.wait_for_registers(lambda read, n=recipe: read[55:57] == [n, 0])
            checksums.append(registers[57])
        assert checksums == [59755, 22122]
        assert plc.write_registers(107, 3) == 3
        assert plc.write_registers(109, 1, 2) == 0
        plc.wait_for_registers(lambda read: read[58:60] == [1, 2])
        assert plc.synchronise()[1] & 0b10_0000
        stop_command(plc.process)
    assert run_edge("records", "lots", "test.toml")["lots"][0]["lot"] == "65538"


def test_registers_report_parts_triggered_through_pipe():
    with start_station(write_line(AREA_SCAN), "--alive", "alive") as plc:
        registers = plc.wait_until_ready()
        assert registers[0] == 1
        assert registers[3:40] == [0] * 37
        assert registers[52] >= 2
        assert registers[57] == 13422
        assert registers[64:68] == [0x1234, 0x5678, 0x0001, 0x8000]
        assert plc.read_registers(64, 4, function=4) == registers[64:68]
        assert plc.write_registers(0, 1) == 2
        assert plc.write_registers(100, registers[40], registers[41] ^ 0x5555, 0, 0) == 3

        plc.synchronise(0x1_FFFC)
        plc.feed_parts(8)
        registers = plc.wait_for_registers(lambda read: read[54] & 1)
        assert registers[1] & 0b1111_1110 == 0b1110  # running, replayed frames, warning
        assert registers[6:8] == [2, 4]
        assert registers[8:24] == [0b1010_0010] + [0] * 15
        assert registers[24:40] == [0b0001_0001] + [0] * 15
        assert registers[42:52] == [0, 8, 0, 3, 0, 2, 0, 3, 0, 0]
        assert registers[53] == 0
        assert registers[62:64] == [0, 1]
        assert registers[68:76] == [0x101, 0, 0x102, 0x100 + 202, 0x102, 0, 0x101, 0]

        heartbeat = registers[2]
        assert plc.write_registers(104, heartbeat, 2, 4) == 0
        wait_until(lambda: plc.read_registers(60, 1) == [heartbeat], plc.process)
        plc.wait_for_registers(lambda read: read[2] != heartbeat)
        reset_request = struct.pack(">BHH", 6, 108, 1)
        assert plc.send_request(reset_request) == reset_request
        plc.wait_for_registers(lambda read: not read[54] & 1)
        wait_until(Path("alive").exists, plc.process)
        assert_json_keys("run", stop_command(plc.process))


def test_count_mismatch_sets_tracking_fault_and_clears_token():
    with start_station(write_line(AREA_SCAN)) as plc:
        plc.synchronise()
        with Path("top.wire").open("wb") as pipe:  # trigger 1, with the count bit of trigger 2
            pipe.write(struct.pack("<dIqB?", time.monotonic(), 1, 0, 0, True))
        registers = plc.wait_for_registers(lambda read: read[53])
    assert (registers[53], registers[1] & 0b1_0010) == (0b10, 0b1_0000)
    assert registers[4:6] == [0, 0]
    assert registers[8:24] == [0] * 16


@pytest.mark.parametrize(
    ("name", "line_text", "expected_checksum"),
    [
        pytest.param(
            "strip", f"{STRIP}{SCAN_KEYS}tile_px = 128\noverlap_px = 16", 26389, id="strip"
        ),
        pytest.param(
            "pellets",
            f"{PELLETS}{SCAN_KEYS}background = 30\ncontrast = 40\nmin_px = 20\nmax_px = 96\n"
            "colour = [160, 160, 160]",
            31631,
            id="pellets",
        ),
    ],
)
def test_line_scan_keeps_checksum_and_report_keys(name, line_text, expected_checksum):
    write_blocks()
    with start_station(write_line(line_text)) as plc:
        assert plc.synchronise()[57] == expected_checksum
        plc.feed_parts(4, verdict_lag=1)
        stop_command(plc.process)
    blocks = map(json.loads, Path("scan.jsonl").read_text().splitlines())
    assert_json_keys(f"{name} report", list(blocks))


def test_plc_sim_json_keeps_keys():
    line_path = write_line(AREA_SCAN.replace("gate_distance = 200", "gate_distance = 4"))
    with start_command("flawgate-edge", "plc-sim", line_path, "--parts", 3, "--json") as simulator:
        wait_until(Path("plc-port").exists, simulator)
        with start_command("flawgate-edge", "run", line_path):
            output = json.loads(simulator.communicate(timeout=TIMEOUT_S)[0])
    assert_json_keys("plc-sim", output)
    assert len(output["gate"]) == output["parts"] == 3


def test_run_check_json_keeps_keys():
    master, slave = os.openpty()
    with os.fdopen(master), os.fdopen(slave):
        Path("plc-port").symlink_to(os.ttyname(slave))
        output = run_edge("run", write_line(AREA_SCAN), "--check", exit_codes=(0, 1))
    assert_json_keys("run --check", output)


def test_capture_json_keeps_keys():
    output = run_edge("capture", write_line(DEFAULTS), "--frames", 2, "-o", "captured")
    assert_json_keys("capture", output)
    assert [frame["path"] for frame in output] == sorted(map(str, Path("captured").glob("*.png")))
