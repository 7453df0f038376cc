"""Updates and rollbacks by command, and the reloader that applies them."""

import itertools
import json
import os
import shutil
import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from edge import CheckError, InputError, Inspector
from edge.bundle import store as store_module
from edge.bundle.directory import Bundle
from edge.bundle.store import MAX_PREVIOUS_BUNDLES, BundleStore
from edge.io.hashing import compute_sha256
from edge.quality.input_limits import InputLimits, SizeRange
from edge.station import bundle_reloader
from edge.station.bundle_reloader import BundleReloader
from tests.support.commands import BIN, run_command, run_flawgate_edge
from tests.support.line import LineHarness, get_good_bits, stop_and_get_counts, wait_until
from tests.support.tiny_bundle import create_frame, write_tiny_bundle

ATTRIBUTION = ("--user", "Ann O'Nym", "--why", "new `lamp` $HOME")


def open_on_cpu(path):
    return Inspector(path, "onnxruntime")


class StoreHarness:
    """Names bundles by brightness limit. A frame of level 120 passes 100, but not 150."""

    def __init__(self, directory):
        self.directory, self.store = directory, BundleStore(directory / "store")

    def get_bundle(self, limit):
        path = self.directory / f"bundle{limit}"
        return path if path.exists() else write_tiny_bundle(path, limit)

    def get_hash(self, limit):
        return Bundle.open(self.get_bundle(limit)).sha256

    def update(self, *limits):
        for limit in limits:
            self.store.update(self.get_bundle(limit), open_on_cpu, "ann", f"limit {limit}")

    def corrupt_bundle(self, limit):
        (self.store.get_bundle_path(self.get_hash(limit)) / "220.png").write_bytes(b"")

    def open_reloader(self, open_inspector=open_on_cpu):
        return closing(BundleReloader(self.store.directory, open_inspector))

    def is_active(self, reloader, limit):
        return reloader.get_inspector().bundle.sha256 == self.get_hash(limit)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle_reloader, "POLL_INTERVAL_S", 0.01)
    return StoreHarness(tmp_path)


@pytest.fixture
def line(write_line):
    return write_line('backend = "onnxruntime"')


def test_update_and_rollback_reach_reloader_between_parts(harness, line):
    run_flawgate_edge("update", line, harness.get_bundle(100), *ATTRIBUTION)
    with harness.open_reloader() as reloader:
        first = reloader.get_inspector()
        run_flawgate_edge("update", line, harness.get_bundle(150), *ATTRIBUTION)
        # A part that is being inspected keeps its inspector.
        assert first.inspect(create_frame(120)).verdict == "pass"
        wait_until(lambda: harness.is_active(reloader, 150))
        assert reloader.get_inspector().inspect(create_frame(120)).verdict == "reject"
        assert (reloader.change.user, reloader.change.reason) == ATTRIBUTION[1::2]
        wait_until(lambda: not first._runners)

        run_flawgate_edge("rollback", line, "--user", "bo", "--why", "too strict")
        wait_until(lambda: harness.is_active(reloader, 100))
        assert reloader.change.user == "bo" and not reloader.update_failed
    assert "by bo: too strict" in run_flawgate_edge("bundles", line).stdout
    assert "no earlier bundle" in run_flawgate_edge("rollback", line, *ATTRIBUTION, status=2).stderr
    assert (
        "pass"
        in run_flawgate_edge(
            "inspect", harness.store.directory, harness.directory / "images"
        ).stdout
    )


def test_running_station_updates_and_rolls_back_without_losing_parts(harness, jetson, write_line):
    run_flawgate_edge("update", write_line(), harness.get_bundle(100), *ATTRIBUTION)
    with ExitStack() as cleanup:
        line = LineHarness(
            harness.directory, harness.store.directory, harness.directory / "images", cleanup
        )
        line.open_pseudo_terminal()
        station = line.start(line.create_simulated_station(backend="tensorrt"))
        token, passed = line.synchronize().token, []

        def feed_part():
            line.trigger()
            snapshot = line.wait_for_part(line.part_count)
            assert snapshot.token == token
            passed.extend(get_good_bits(snapshot, 1))
            return passed[-1]

        def run_and_wait_for_switch(command, *bundle):
            arguments = (command, harness.directory / "line.toml", *bundle, *ATTRIBUTION)
            was_good, process = feed_part(), line.spawn(BIN / "flawgate-edge", *arguments)
            wait_until(lambda: feed_part() != was_good)
            assert process.wait() == 0

        run_and_wait_for_switch("update", harness.get_bundle(150))
        run_and_wait_for_switch("rollback")
        counts = stop_and_get_counts(station)
    assert [good for good, _ in itertools.groupby(passed)] == [True, False, True]
    assert (counts["pass"], counts["reasons"]["defect"]) == (sum(passed), passed.count(False))


def test_reloader_never_waits_for_build(harness):
    harness.update(100)
    building, may_finish = threading.Event(), threading.Event()

    def open_slowly(path):
        if path.name == harness.get_hash(150):
            building.set()
            assert may_finish.wait(30)
        return open_on_cpu(path)

    with harness.open_reloader(open_slowly) as reloader:
        harness.update(150)
        assert building.wait(30) and harness.is_active(reloader, 100)
        assert reloader.change.reason == "limit 100"
        may_finish.set()
        wait_until(lambda: harness.is_active(reloader, 150))


def test_invalid_or_damaged_bundle_changes_nothing(harness, line):
    harness.update(100, 150)
    harness.corrupt_bundle(100)
    before = sorted(harness.store.directory.rglob("*")), harness.store.get_state()
    invalid = write_tiny_bundle(harness.directory / "invalid", is_valid=False)
    assert (
        "failed validation"
        in run_flawgate_edge("update", line, invalid, *ATTRIBUTION, status=1).stderr
    )
    (invalid / "30.png").unlink()
    assert "damaged" in run_flawgate_edge("update", line, invalid, *ATTRIBUTION, status=2).stderr
    assert "damaged" in run_flawgate_edge("rollback", line, *ATTRIBUTION, status=2).stderr
    assert (sorted(harness.store.directory.rglob("*")), harness.store.get_state()) == before


@pytest.mark.parametrize("error", [CheckError, InputError, MemoryError])
def test_bundle_that_fails_to_load_is_rolled_back(harness, error):
    def open_inspector(path):
        if path.name == harness.get_hash(150):
            raise error("no room")
        return open_on_cpu(path)

    harness.update(100)
    with harness.open_reloader(open_inspector) as reloader:
        harness.update(150)
        wait_until(lambda: harness.store.get_state().failed == harness.get_hash(150))
        assert reloader.update_failed and harness.is_active(reloader, 100)
    with harness.open_reloader(open_inspector) as reloader:
        assert reloader.update_failed and "no room" in reloader.change.reason
        harness.update(160)
        wait_until(lambda: harness.is_active(reloader, 160) and not reloader.update_failed)


def test_stations_sharing_store_roll_back_together(harness):
    harness.update(100, 150)
    with harness.open_reloader() as first, harness.open_reloader() as second:
        assert first.fall_back() and harness.is_active(first, 100) and first.update_failed
        wait_until(lambda: harness.is_active(second, 100))
        assert second.change.user == "station" and not first.fall_back()


def test_damaged_new_bundle_falls_back_at_start(harness):
    harness.update(100, 150)
    harness.corrupt_bundle(150)
    with harness.open_reloader() as reloader:
        assert harness.is_active(reloader, 100) and reloader.update_failed
    harness.update(150)  # repairs the copy
    with harness.open_reloader() as reloader:
        assert harness.is_active(reloader, 150) and not reloader.update_failed


def test_fault_unrelated_to_update_causes_no_rollback(harness):
    def open_without_gpu(path):
        raise InputError("no usable NVIDIA GPU")

    harness.update(100, 150)
    before = harness.store.get_state()
    with pytest.raises(InputError, match="GPU"):
        BundleReloader(harness.store.directory, open_without_gpu)
    assert harness.store.get_state() == before


def test_bundle_past_probation_is_never_rolled_back(harness, monkeypatch):
    harness.update(100, 150)
    with harness.open_reloader() as reloader:
        for seconds, frame_count in ((0, 5), (3600, 0)):
            monkeypatch.setattr(
                bundle_reloader, "PROBATION_S", 3600
            )  # so that both limits are never met at once
            monkeypatch.setattr(bundle_reloader, "PROBATION_FRAME_COUNT", frame_count)
            monkeypatch.setattr(bundle_reloader, "PROBATION_S", seconds)
            time.sleep(0.1)
            assert harness.store.get_state().on_probation
        monkeypatch.setattr(bundle_reloader, "PROBATION_FRAME_COUNT", 5)
        monkeypatch.setattr(bundle_reloader, "PROBATION_S", 0)
        reloader.get_inspector().inspect_batch([create_frame(120)] * 5)
        wait_until(lambda: not harness.store.get_state().on_probation)
        assert not reloader.fall_back()
    harness.corrupt_bundle(150)
    with pytest.raises(InputError, match="damaged"):
        BundleReloader(harness.store.directory, open_on_cpu)


def test_probation_rolls_back_after_crashes_but_not_reboots(harness, monkeypatch):
    harness.update(100, 150)
    crash = (
        "import os, pathlib, sys; from edge.station.bundle_reloader import BundleReloader; "
        "BundleReloader(pathlib.Path(sys.argv[1]), lambda _: os.kill(os.getpid(), 9))"
    )
    for _ in range(bundle_reloader.MAX_CRASHES):
        with harness.open_reloader() as reloader:
            assert harness.is_active(reloader, 150)
        run_command(sys.executable, "-c", crash, harness.store.directory, status=-9)
    after_reboot = shutil.copytree(harness.store.directory, harness.directory / "rebooted")
    with harness.open_reloader() as reloader:
        assert harness.is_active(reloader, 100) and "crashed 3 times" in reloader.change.reason
    monkeypatch.setattr(bundle_reloader, "_BOOT", "another")
    with closing(BundleReloader(after_reboot, open_on_cpu)) as reloader:
        assert harness.is_active(reloader, 150)


def test_full_disk_or_damaged_store_does_not_stop_reloader(harness, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    harness.update(100, 150)
    harness.corrupt_bundle(150)
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "write_file", raise_disk_full)
        with harness.open_reloader() as reloader:
            time.sleep(0.1)
            assert harness.is_active(reloader, 100) and reloader.update_failed
    harness.update(100)
    with harness.open_reloader() as reloader:
        (harness.store.directory / "store.json").write_text('{"current": "../../elsewhere"')
        wait_until(lambda: reloader.update_failed)
        harness.update(160)
        wait_until(lambda: harness.is_active(reloader, 160) and not reloader.update_failed)


def test_store_keeps_limited_history_newest_first(harness):
    limits = range(100, 103 + MAX_PREVIOUS_BUNDLES)
    harness.update(*limits, limits[-1])
    assert len(list((harness.store.directory / "bundles").iterdir())) == MAX_PREVIOUS_BUNDLES + 1
    for limit in limits[-2:1:-1]:
        assert harness.store.roll_back(open_on_cpu, "ann", "back").current == harness.get_hash(
            limit
        )
    assert not harness.store.get_state().previous


def test_plain_bundle_is_never_reloaded(tiny_bundle):
    with closing(BundleReloader(tiny_bundle, open_on_cpu)) as reloader:
        assert not (reloader.change or reloader.fall_back() or reloader.update_failed)


def test_update_syncs_every_file_before_switch(harness, monkeypatch):
    """kill -9 loses nothing that was written; a power cut loses all that was not synced."""
    synced, fsync, replace = {}, os.fsync, os.replace

    def get_contents(path):
        return (
            sorted(entry.name for entry in path.glob("[!.]*"))
            if path.is_dir()
            else path.stat().st_size
        )

    def record_fsync(descriptor):
        fsync(descriptor)
        path = Path(f"/proc/self/fd/{descriptor}")
        synced[path.stat().st_ino] = get_contents(path)

    def list_unsynced(*paths):
        return [path for path in paths if synced.get(path.stat().st_ino) != get_contents(path)]

    def record_switch(source, target):
        bundles = harness.store.directory / "bundles"
        switches.append(list_unsynced(source, bundles, *bundles.rglob("*")))
        replace(source, target)

    bundles, switches = [harness.get_bundle(100), harness.get_bundle(150)], []
    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "replace", record_switch)
    for bundle in bundles:
        harness.store.update(bundle, open_on_cpu, "ann", "why")
        assert not list_unsynced(harness.store.directory, harness.directory)
    assert switches == [[], []]


def test_each_station_and_recipe_has_own_store(harness, line):
    second = line.read_text().partition("[plc]")[0].replace('"store"', '"other"\nname = "side"')
    recipe = '[[recipe]]\nnumber = 2\nbundles = ["small", "small"]\n'
    line.write_text(line.read_text() + second + recipe)
    for options in ([], ["--station", "top"], ["--recipe", 3]):
        process = run_flawgate_edge(
            "update", line, harness.get_bundle(100), *ATTRIBUTION, *options, status=2
        )
        assert "--" in process.stderr
    for directory, options in (("other", ["--station", "side"]), ("small", ["--recipe", 2])):
        process = run_flawgate_edge(
            "update", line, harness.get_bundle(100), *ATTRIBUTION, *options, "--json"
        )
        assert (
            json.loads(process.stdout)["current"]
            == Bundle.open(harness.directory / directory).sha256
        )
    assert not harness.store.directory.exists()


def write_sized_bundle(directory, size_wh):
    limits = InputLimits([SizeRange.from_sizes([size_wh])], "any", size_wh)
    return write_tiny_bundle(directory / str(size_wh), input_limits=limits)


@pytest.mark.parametrize(
    "camera",
    [
        'kind = "replay"\npath = "images"\nparts_per_s = 1\nregion = [2, 2, 64, 48]',
        'kind = "v4l2"\ndevice = "video"\nwaive_count_bit = true\nsize = [64, 48]',
    ],
)
def test_update_rejects_bundle_that_excludes_configured_frame_size(harness, line, camera):
    station = f'[[station]]\nbundle = "store"\nbackend = "onnxruntime"\n[station.camera]\n{camera}'
    line.write_text(f'parts_per_s = 1\n{station}\n[plc]\nport = "plc-port"\n')
    matching, other = (write_sized_bundle(harness.directory, size) for size in ((64, 48), (24, 24)))
    run_flawgate_edge("update", line, matching, *ATTRIBUTION)
    before = harness.store.get_state()
    assert (
        "frame size 64x48"
        in run_flawgate_edge("update", line, other, *ATTRIBUTION, status=2).stderr
    )
    assert harness.store.get_state() == before


def test_update_warns_if_current_bundle_excludes_new_frame_size(harness, line):
    for size_wh, is_warning_expected in (((64, 48), False), ((66, 48), False), ((24, 24), True)):
        process = run_flawgate_edge(
            "update", line, write_sized_bundle(harness.directory, size_wh), *ATTRIBUTION
        )
        assert ("the bundle in use rejects" in process.stderr) == is_warning_expected


def test_update_never_replaces_files_outside_store(harness, line):
    assert "no update" in run_flawgate_edge("rollback", line, *ATTRIBUTION, status=2).stderr
    assert "one line" in run_flawgate_edge("rollback", line, *ATTRIBUTION[:3], " ", status=2).stderr
    shutil.copytree(harness.get_bundle(100), harness.store.directory)
    with pytest.raises(InputError, match="is a plain bundle"):
        harness.update(150)
    (harness.store.directory / "manifest.json").unlink()
    with pytest.raises(InputError, match="is in the way"):
        harness.update(150)


def test_manifest_path_outside_bundle_is_rejected(harness):
    bundle = harness.get_bundle(100)
    (harness.directory / "outside").write_bytes(b"x")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["sha256"]["../outside"] = compute_sha256(b"x")
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    (bundle / "manifest.sha256").write_text(compute_sha256(json.dumps(manifest).encode()))
    with pytest.raises(InputError, match="outside the bundle"):
        harness.update(100)
