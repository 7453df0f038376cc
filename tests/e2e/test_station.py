"""The real process on a pseudo-terminal. test_field_reports.py has more failure cases."""

import json
import os
import shutil
import signal
import threading
import time

import cv2
import numpy as np
import pytest

from edge import Inspector
from edge.bundle.store import BundleStore
from edge.io.images import encode_png
from edge.plc.commands import IssueHeartbeat
from edge.plc.modbus.registers import CommandAddress
from edge.plc.snapshot import FaultFlags, RecipeState, StatusFlags, WarningFlags
from edge.simulation.plc_logic import Plc
from edge.simulation.simulator import Simulator
from edge.station import supervisor
from edge.station.bundle_reloader import POLL_INTERVAL_S
from edge.station.config import load_line_config
from edge.station.line_runtime import LineRuntime
from tests.support.commands import BIN, run_flawgate_edge
from tests.support.line import get_good_bits, stop_and_get_counts, wait_until
from tests.support.tiny_bundle import write_tiny_bundle


def test_plc_passes_exactly_good_parts_across_count_wraparound(line, is_good):
    master, station = line.open_pseudo_terminal(), line.start()
    run = Simulator(master, Plc(gate_distance=200, count=2**32 - 15)).feed(len(is_good), 100)
    assert [verdict == "pass" for verdict in run.gate] == is_good
    counts = stop_and_get_counts(station)
    assert (counts["triggers"], counts["pass"], counts["not_inspected"]) == (40, sum(is_good), 0)


def test_plc_sim_passes_part_only_if_both_stations_pass_it(line, is_good, tmp_path):
    side_directory = tmp_path / "other side"
    side_directory.mkdir()
    for index, path in enumerate(sorted(line.images.iterdir(), reverse=True)):
        shutil.copy(path, side_directory / f"{index:02}.png")
    stations = (
        line.create_simulated_station("top"),
        line.create_simulated_station("side", side_directory, offset=3),
    )
    path = line.write_config(*stations, parts_per_s=40, gate_distance=100, plc={"timeout_ms": 1000})
    plc = line.spawn(BIN / "flawgate-edge", "plc-sim", path, "--parts", 40, "--json")
    wait_until((tmp_path / "station").exists)
    line.restart()
    result = json.loads(plc.communicate(timeout=60)[0])
    expected = [top and side for top, side in zip(is_good, reversed(is_good), strict=True)]
    assert [verdict == "pass" for verdict in result["gate"]] == expected and any(expected)
    assert (result["synchronisations"], result["gating"], result["faults"]) == (1, True, [])


def test_video_is_replayed_frame_by_frame(line, frames, is_good, tmp_path):
    line.images = tmp_path / "parts.avi"
    video = cv2.VideoWriter(str(line.images), cv2.VideoWriter.fourcc(*"FFV1"), 25, (256, 256))
    for frame in frames:
        video.write(frame)
    video.release()
    line.open_pseudo_terminal()
    line.start()
    line.synchronize()
    assert get_good_bits(line.wait_for_part(40), 40) == is_good


def test_unreadable_frame_does_not_shift_verdicts(line, is_good, tmp_path):
    line.images = shutil.copytree(line.images, tmp_path / "images")
    sorted(line.images.iterdir())[3].write_bytes(b"")
    line.open_pseudo_terminal()
    line.start()
    line.synchronize()
    assert is_good[3]
    assert get_good_bits(line.wait_for_part(40), 40) == [*is_good[:3], False, *is_good[4:]]
    assert stop_and_get_counts(line.station)["reasons"]["no_frame"] == 1


def test_dark_overexposed_and_defocused_frames_do_not_pass(line, good_frame, tmp_path):
    degraded = [good_frame // 8, cv2.add(good_frame, (120,) * 3), cv2.blur(good_frame, (9, 9))]
    line.images = tmp_path / "images"
    line.images.mkdir()
    for index, image in enumerate([good_frame, *degraded]):
        (line.images / f"{index}.png").write_bytes(encode_png(image))
    line.open_pseudo_terminal()
    line.start(alarm_after_rejects=3)
    line.synchronize()
    snapshot = line.wait_for_part(4)
    assert (snapshot.good, snapshot.causes[:4]) == (0b1000, (0x100 + 202,) * 3 + (0,))
    assert snapshot.warnings == WarningFlags.CONSECUTIVE_REJECTS
    assert snapshot.status & StatusFlags.WARNING
    assert line.master.write(CommandAddress.RESET, [1]) and not line.poll().warnings


def test_cause_code_is_defect_class(line, bundle, frames):
    line.open_pseudo_terminal()
    line.start()
    line.synchronize()
    results = Inspector(bundle, "onnxruntime").inspect_batch(frames[-32:])
    expected = [0 if r.verdict == "pass" else 0x101 + r.class_ids[0] for r in reversed(results)]
    assert line.wait_for_part(40).causes == tuple(expected) and len(set(expected)) > 4


def test_overload_rejects_late_parts_without_shifting_verdicts(line, is_good):
    line.open_pseudo_terminal()
    line.start(line.create_replay_station(5000, loop=True), deadline_ms=100)
    line.synchronize()
    snapshot = line.wait_for_snapshot(lambda s: s.totals.triggers >= 2000)
    parts = range(snapshot.newest_id - 255, snapshot.newest_id + 1)
    for part, has_passed in zip(parts, get_good_bits(snapshot, 256), strict=True):
        assert is_good[(part - 1) % 40] or not has_passed
    assert snapshot.warnings & WarningFlags.OVERLOAD
    assert stop_and_get_counts(line.station)["not_inspected"] > 1000


def test_resynchronization_discards_old_frames(line, is_good):
    line.open_pseudo_terminal()
    line.start(line.create_replay_station(1000))
    first, second = line.synchronize(0).token, line.synchronize(9000).token
    snapshot = line.wait_for_part(9040)
    assert first != second == snapshot.token
    assert get_good_bits(snapshot, 256) == [False] * 216 + is_good


def test_stray_pulse_latches_fault_until_reset(line, is_good):
    line.open_pseudo_terminal()
    line.start(line.create_simulated_station())
    first = line.synchronize().token
    line.trigger(4)
    line.wait_for_part(4)
    line.trigger_pipes[0].trigger(is_good.index(True), line.plc.count & 1)
    snapshot = line.wait_for_snapshot(lambda s: s.token != first)
    assert (snapshot.token, snapshot.good, snapshot.faults) == (0, 0, FaultFlags.TRACKING)
    line.resynchronize()
    line.trigger(36)
    snapshot = line.wait_for_part(40)
    assert get_good_bits(snapshot, 36) == is_good[4:] and snapshot.totals.triggers == 40
    assert snapshot.status & StatusFlags.FAULT
    assert (
        line.master.write(CommandAddress.RESET, [1]) and not line.poll().status & StatusFlags.FAULT
    )


def test_synchronization_is_refused_during_warm_up(line):
    master = line.open_pseudo_terminal()
    line.start(warm_up_s=600)
    snapshot = wait_until(master.poll)
    assert snapshot.status == StatusFlags.WARMING_UP | StatusFlags.REPLAY
    assert not master.write(
        CommandAddress.SYNCHRONIZE, [*divmod(snapshot.offered_token, 2**16), 0, 0]
    )
    stop_and_get_counts(line.station)
    line.start(warm_up_s=0.5)
    assert line.synchronize().status == StatusFlags.READY | StatusFlags.RUNNING | StatusFlags.REPLAY


def test_recipe_change_requires_stopped_line(line, bundle_copy, tmp_path):
    recipes = [{"number": 7, "bundles": [str(bundle_copy)]}, {"number": 8, "bundles": ["gone"]}]
    master = line.open_pseudo_terminal()
    line.start(line.create_simulated_station(), recipe=recipes)
    snapshot = wait_until(master.poll)
    assert (snapshot.recipe, snapshot.status & StatusFlags.READY) == (0, 0)  # no default
    first = line.synchronize(recipe=1)
    # Selecting the active recipe again is allowed while the line runs.
    while master.write(CommandAddress.RECIPE, [1]) and line.part_count < 3:
        line.trigger()
        line.wait_for_part(line.part_count)
    assert line.part_count == 3 and not master.write(CommandAddress.RECIPE, [9])
    assert not master.write(CommandAddress.RECIPE, [7])
    wait_until(lambda: master.write(CommandAddress.RECIPE, [8]))
    failed = wait_until(lambda: (s := master.poll()).recipe_state is RecipeState.FAILED and s)
    assert (failed.token, failed.recipe, failed.status & StatusFlags.READY) == (0, 0, 0)
    seventh = line.synchronize(3, recipe=7)
    assert (seventh.recipe, seventh.faults) == (7, FaultFlags.RECIPE)
    assert seventh.token != first.token


def test_checksum_changes_with_settings(line):
    master, checksums = line.open_pseudo_terminal(), []
    for deadline_ms in (100, 100, 101):
        line.start(deadline_ms=deadline_ms)
        checksums.append(wait_until(master.poll).checksum)
        stop_and_get_counts(line.station)
    assert checksums[0] == checksums[1] != checksums[2]


def test_shadow_mode_is_flagged_and_recorded(line, is_good):
    line.open_pseudo_terminal()
    line.start(shadow=True, records={"path": "records"})
    assert line.synchronize().status & StatusFlags.SHADOW
    assert get_good_bits(line.wait_for_part(40), 40) == is_good
    stop_and_get_counts(line.station)
    run_flawgate_edge(
        "records", "export", line.directory / "line.toml", "-o", line.directory / "csv"
    )
    assert len((line.directory / "csv" / "parts.csv").read_text().splitlines()) == 1 + 40


def test_sigterm_publishes_empty_window_before_exit(line):
    master = line.open_pseudo_terminal()
    line.start(line.create_simulated_station())
    line.synchronize()
    line.trigger(10)
    assert line.wait_for_part(10).good
    line.trigger(2, dropping_cameras=line.trigger_pipes)
    line.poll()
    line.station.send_signal(signal.SIGTERM)
    last = wait_until(lambda: (snapshot := master.poll()) and not snapshot.token and snapshot)
    assert (last.good, last.status & StatusFlags.READY) == (0, 0)
    assert json.loads(line.station.communicate(timeout=30)[0])["triggers"] == 12


@pytest.mark.parametrize("change", ["update", "rollback", "recipe"])
def test_sigterm_exits_cleanly_after_an_openvino_bundle_is_replaced(line, tmp_path, change):
    bundles = [write_tiny_bundle(tmp_path / f"tiny{limit}", limit) for limit in (100, 110, 120)]
    line.bundle = tmp_path / "store"
    store, change_details = BundleStore(line.bundle), (lambda _: None, "engineer", "test")
    for bundle in bundles[:2]:
        store.update(bundle, *change_details)
    line.open_pseudo_terminal()
    recipe = {"number": 2, "bundles": [str(bundles[2])]}
    line.start(line.create_simulated_station(backend="openvino", precision="fp32"), recipe=[recipe])
    checksum = line.synchronize().checksum
    if change == "update":
        store.update(bundles[2], *change_details)
    elif change == "rollback":
        store.roll_back(*change_details)
    else:
        line.synchronize(recipe=2)
    line.wait_for_snapshot(lambda snapshot: snapshot.checksum != checksum)
    line.trigger(3)
    line.wait_for_part(3)
    time.sleep(2 * POLL_INTERVAL_S)  # until the previous bundle has been freed
    assert stop_and_get_counts(line.station)["triggers"] == 3


def test_unplugged_adapter_loses_no_part(line, is_good):
    line.open_pseudo_terminal()
    line.start(line.create_simulated_station())
    token = line.synchronize().token
    os.close(line.plc_end)
    line.trigger(40)
    while "the serial link was lost" not in line.station.stderr.readline():
        assert line.station.poll() is None
    line.open_pseudo_terminal()
    snapshot = line.wait_for_part(40)
    assert (snapshot.token, get_good_bits(snapshot, 40)) == (token, is_good)
    assert snapshot.warnings == WarningFlags.LINK_LOST


def test_hung_inference_stops_heartbeat_and_crash_stops_runtime(line, monkeypatch, tmp_path):
    frozen, release, snapshots = threading.Event(), threading.Event(), []

    def inspect_batch(*_):
        frozen.set()
        release.wait(30)
        raise MemoryError

    def run_plc():
        try:
            line.synchronize()
            line.trigger(dropping_cameras=line.trigger_pipes[:1])
            frozen.wait(30)
            line.poll()
            snapshots.extend(line.wait_for_snapshot(lambda s: s.faults) for _ in range(20))
            alive_file.unlink(missing_ok=True)
            time.sleep(1)
        finally:
            release.set()

    line.open_pseudo_terminal()
    alive_file, stations = tmp_path / "alive", map(line.create_simulated_station, ("top", "side"))
    monkeypatch.setattr(Inspector, "inspect_batch", inspect_batch)
    monkeypatch.setattr(supervisor, "INFERENCE_TIMEOUT_S", 1)
    settings = load_line_config(line.write_config(*stations, deadline_ms=500))
    with LineRuntime(settings, alive_file) as station, pytest.raises(MemoryError):
        threading.Thread(target=run_plc).start()
        station.run()
    assert len(snapshots) == 20 and len({snapshot.heartbeat for snapshot in snapshots}) == 1
    assert (snapshots[0].faults, snapshots[0].token, alive_file.exists()) == (
        FaultFlags.INFERENCE,
        0,
        False,
    )


def test_get_snapshot_changes_no_state(line):
    line.open_pseudo_terminal()
    with LineRuntime(load_line_config(line.write_config())) as runtime:
        for pipeline in runtime.pipelines:
            pipeline.inspect_frames()  # a heartbeat requires a step of each inference thread
        first = runtime.supervisor.get_snapshot()
        assert runtime.supervisor.get_snapshot() == first and first.heartbeat == 0
        runtime.supervisor.execute(IssueHeartbeat())
        assert runtime.supervisor.get_snapshot() == first._replace(heartbeat=1)


def test_missing_plc_reports_raise_warning(line):
    master = line.open_pseudo_terminal()
    line.start()
    assert line.synchronize().heartbeat == wait_until(lambda: master.poll(100)).echoed_heartbeat
    wait_until(lambda: master.poll().warnings & WarningFlags.PLC_SILENT)


@pytest.mark.parametrize(
    ("settings", "failed"),
    [
        ({}, []),
        ({"gate_distance": 2}, ["gate"]),
        ({"plc": {"baud": 9600}}, ["baud rate"]),
        ({"plc": {"timeout_ms": 60_000}, "gate_distance": 1000}, ["window"]),
        ({"parts_per_s": 10_000}, ["top, recipe 1", "baud rate", "window", "gate"]),
    ],
)
def test_check_names_settings_that_cannot_sustain_rate(line, settings, failed):
    line.open_pseudo_terminal()
    valid_settings = {"parts_per_s": 5, "gate_distance": 40, "deadline_ms": 500}
    path = line.write_config(line.create_simulated_station(), **valid_settings | settings)
    findings = json.loads(
        run_flawgate_edge("run", path, "--check", "--json", status=bool(failed)).stdout
    )
    assert [finding["subject"] for finding in findings if not finding["ok"]] == failed


def test_capture_saves_lossless_frames_without_overwriting(line, frames, tmp_path):
    path = line.write_config(line.create_replay_station(region=[8, 16, 200, 100]))
    for _ in range(2):
        output = run_flawgate_edge("capture", path, "-o", tmp_path / "saved", "--frames", 3).stdout
    saved = [cv2.imread(str(path)) for path in sorted((tmp_path / "saved").iterdir())]
    assert np.array_equal(saved, [frame[16:116, 8:208] for frame in frames[:3]] * 2)
    assert output.count("focus") == output.count("brightness") == 3
