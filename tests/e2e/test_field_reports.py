"""Failures of other systems on real lines. Camera failures are in tests/edge/cameras."""

import os
import select
import shutil
import signal
import time

import numpy as np
import pytest

from edge.io.images import encode_png
from edge.plc.modbus.rtu import append_crc, compute_crc
from edge.plc.snapshot import WarningFlags
from tests.support.commands import run_flawgate_edge
from tests.support.line import get_good_bits, stop_and_get_counts

READ_PATTERN = append_crc(bytes.fromhex("01 03 00 40 00 02"))
PATTERN = append_crc(bytes.fromhex("01 03 04 12 34 56 78"))
RESET = append_crc(bytes.fromhex("01 06 00 6C 00 01"))
FTDI_LATENCY_S = 0.016


@pytest.fixture
def running_line(line):
    line.open_pseudo_terminal()
    line.start(line.create_simulated_station())
    line.synchronize()
    return line


def send_chunks(line, *chunks):
    for chunk in chunks:
        os.write(line.plc_end, chunk)
        time.sleep(FTDI_LATENCY_S)


def receive_bytes(line, expected_bytes):
    """Wait for `expected_bytes` bytes, and return them with any that follow within 0.2 s."""
    data = b""
    while select.select([line.plc_end], [], [], 30 if len(data) < expected_bytes else 0.2)[0]:
        data += os.read(line.plc_end, 4096)
    return data


def test_trigger_ignored_by_busy_camera_does_not_shift_verdicts(running_line, is_good):
    """basler/pypylon#285"""
    running_line.trigger(3, polls_per_part=10)
    running_line.trigger(dropping_cameras=running_line.trigger_pipes, polls_per_part=20)
    running_line.trigger(36, polls_per_part=10)
    assert is_good[3]
    assert get_good_bits(running_line.wait_for_part(40), 40) == [*is_good[:3], False, *is_good[4:]]


def test_two_cameras_stay_paired_after_dropped_frame(line, is_good):
    """basler/pypylon#447"""
    line.open_pseudo_terminal()
    line.start(
        line.create_simulated_station("top"), line.create_simulated_station("side", offset=2)
    )
    line.synchronize()
    line.trigger(5, polls_per_part=10)
    line.trigger(dropping_cameras=line.trigger_pipes[1:], polls_per_part=20)
    line.trigger(36, polls_per_part=10)
    assert is_good[3]
    assert get_good_bits(line.wait_for_part(40), 40) == [*is_good[:3], False, *is_good[4:]]


def test_slow_consumer_causes_counted_late_rejects(line, is_good):
    """basler/pypylon#332"""
    line.open_pseudo_terminal()
    line.start(line.create_simulated_station(), deadline_ms=1000)
    line.synchronize()
    line.station.send_signal(signal.SIGSTOP)
    os.waitpid(line.station.pid, os.WUNTRACED)
    line.trigger(30)
    time.sleep(1.1)
    line.station.send_signal(signal.SIGCONT)
    line.wait_for_part(30)
    line.trigger(10)
    snapshot = line.wait_for_part(40)
    assert get_good_bits(snapshot, 40) == [False] * 30 + is_good[30:]
    assert snapshot.warnings & WarningFlags.OVERLOAD
    assert stop_and_get_counts(line.station)["reasons"]["late"] == 30


def test_other_slaves_traffic_is_ignored(running_line):
    """pymodbus-dev/pymodbus#674"""
    request = append_crc(bytes.fromhex("02 03 00 00 00 08"))
    reply = append_crc(bytes.fromhex("02 03 10") + READ_PATTERN + bytes.fromhex("01 03 01 10") * 2)
    for _ in range(3):
        send_chunks(
            running_line, request, reply, append_crc(bytes.fromhex("03 83 02")), READ_PATTERN
        )
        assert receive_bytes(running_line, len(PATTERN)) == PATTERN


def test_request_with_pause_after_each_byte_is_answered(running_line):
    """pymodbus-dev/pymodbus#880"""
    send_chunks(running_line, *(bytes([byte]) for byte in READ_PATTERN))
    assert receive_bytes(running_line, len(PATTERN)) == PATTERN


def test_long_write_in_bursts_is_answered(running_line):
    """ljean/modbus-tk#112"""
    longest = append_crc(bytes.fromhex("01 10 00 64 00 7B F6") + bytes.fromhex("01 03") * 123)
    send_chunks(
        running_line, *(longest[index : index + 17] for index in range(0, len(longest), 17))
    )
    assert receive_bytes(running_line, 5) == append_crc(bytes.fromhex("01 90 02"))


def test_local_echo_is_ignored(line):
    """pymodbus-dev/pymodbus#1184"""
    line.open_pseudo_terminal()
    line.start(plc={"local_echo": True})
    for echo in ([RESET], [RESET[:1], RESET[1:5], RESET[5:]]):
        send_chunks(line, RESET)
        assert receive_bytes(line, len(RESET)) == RESET
        send_chunks(line, *echo)
        assert receive_bytes(line, 0) == b""


def test_rs485_without_driver_support_exits_2(line):
    """stephane/libmodbus#606. A pseudo-terminal has no RS-485 mode, and there is no fallback."""
    line.open_pseudo_terminal()
    error = run_flawgate_edge("run", line.write_config(plc={"rs485": True}), status=2).stderr
    assert "RS485" in error


def test_zero_byte_flood_is_counted_as_stray_bytes(running_line):
    """agilexrobotics/limo_pro_doc#2"""
    send_chunks(running_line, *[bytes(1000)] * 20, bytes(5) + READ_PATTERN[5:])
    assert receive_bytes(running_line, 0) == b""
    send_chunks(running_line, READ_PATTERN)
    assert compute_crc(reply := receive_bytes(running_line, len(PATTERN))) == 0 and reply == PATTERN
    assert running_line.poll().stray_bytes == 20_008


def test_delayed_plc_read_does_not_shift_verdicts(running_line, is_good):
    """A results buffer that lagged by one trigger."""
    running_line.trigger(40)
    time.sleep(1)
    running_line.wait_for_part(40)
    gate_passes = [
        running_line.plc.trigger() == "pass" for _ in range(running_line.plc.gate_distance)
    ]
    assert gate_passes[-40:] == is_good and not any(gate_passes[:-40])


def test_empty_pocket_is_rejected_without_shifting_verdicts(line, frames, is_good, tmp_path):
    """A shift register that moved on results."""
    line.images = shutil.copytree(line.images, tmp_path / "images")
    track = np.tile(frames[3][:16, :16], (16, 16, 1))
    sorted(line.images.iterdir())[3].write_bytes(encode_png(track))
    line.open_pseudo_terminal()
    line.start(
        line.create_simulated_station("top"), line.create_simulated_station("side", offset=1)
    )
    line.synchronize()
    line.trigger(41)
    assert is_good[3]
    assert get_good_bits(line.wait_for_part(40), 40) == [*is_good[:3], False, *is_good[4:]]


def test_runtime_restarted_during_polling_has_no_token(running_line, is_good):
    """One power-cycled slave that stalled a bus."""
    running_line.trigger(10)
    assert running_line.wait_for_part(10).good
    running_line.station.kill()
    running_line.station.wait()
    running_line.trigger(10)
    send_chunks(running_line, *[READ_PATTERN] * 5)
    running_line.restart()
    assert receive_bytes(running_line, 0) == b""  # no reply to requests that have timed out
    snapshot = running_line.poll()
    assert (snapshot.token, snapshot.good) == (0, 0)
    running_line.resynchronize()
    running_line.trigger(20)
    assert get_good_bits(running_line.wait_for_part(40), 40) == [False] * 20 + is_good[20:]
