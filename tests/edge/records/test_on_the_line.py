"""The recorder in a real runtime process, observed through the PLC."""

import resource

from edge.io.images import encode_png
from edge.plc.modbus.registers import CommandAddress
from edge.plc.snapshot import FaultFlags, StatusFlags, WarningFlags
from tests.edge.records.harness import GOOD, NEARLY
from tests.support.line import get_good_bits, stop_and_get_counts, wait_until
from tests.support.tiny_bundle import write_tiny_bundle

RECORDS = {"path": "records", "min_free_mb": 0}


def count_parts(records_harness):
    return records_harness.query_column("SELECT count(*) FROM parts")[0]


def test_kill_under_load_leaves_consistent_records_and_crash_gap(records_harness, line):
    looping = line.create_replay_station(400, loop=True) | {"precision": "int8"}
    line.start(looping, records=RECORDS)
    line.synchronize()
    line.wait_for_snapshot(lambda _: count_parts(records_harness) > 200)
    line.station.kill()
    line.station.wait()
    (gap,) = records_harness.json("records verify")["gaps"]
    gap_row, *rows = records_harness.export_csv()
    assert [int(row["part_id"]) for row in rows] == [*range(1, gap["after_part_id"] + 1)]
    assert (gap["cause"], gap_row["verdict"]) == ("crash", "gap")
    assert f"Any parts after ID {len(rows)}," in records_harness.create_client().get("/parts").text

    line.restart()
    stop_and_get_counts(line.station)
    (closed,) = records_harness.json("records verify")["gaps"]
    assert closed["until_us"] > closed["from_us"] == gap["from_us"]
    files = {
        str(path.relative_to(records_harness.records))
        for path in records_harness.records.rglob("*.tiff")
    }
    # These files were written, but their rows were never committed.
    unknown = records_harness.json("records verify")["unknown_images"]
    assert files == {*records_harness.query_column("SELECT path FROM images"), *unknown}


def test_disk_write_error_faults_and_blocks_passes_until_recovery(records_harness, line):
    line.start(line.create_simulated_station() | {"precision": "int8"}, records=RECORDS)
    line.synchronize()
    wait_until(lambda: records_harness.query_column("SELECT 1 FROM setups"))
    # No file may now grow beyond the status file's size, as on a disk with no block left.
    limits = resource.prlimit(line.station.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(line.station.pid, resource.RLIMIT_FSIZE, (32_768, limits[1]))
    line.trigger(4)
    snapshot = line.wait_for_snapshot(lambda snapshot: snapshot.faults)
    assert (snapshot.faults, snapshot.token, snapshot.good) == (FaultFlags.RECORDS, 0, 0)
    assert not snapshot.status & StatusFlags.READY and count_parts(records_harness) == 0
    wait_until(
        lambda: (
            "Parts could not be recorded" in records_harness.create_client().get("/live/now").text
        )
    )

    resource.prlimit(line.station.pid, resource.RLIMIT_FSIZE, limits)
    line.resynchronize()
    line.trigger(4)
    assert get_good_bits(line.wait_for_part(8), 4) == [True, True, False, False]
    assert stop_and_get_counts(line.station)["triggers"] == 8
    assert [row["part_id"] for row in records_harness.export_csv()] == list("12345678")


def test_runtime_below_min_free_mb_is_never_ready(records_harness, line):
    line.start(records=RECORDS | {"min_free_mb": 1e9})
    snapshot = wait_until(line.master.poll)
    assert snapshot.faults == FaultFlags.RECORDS and not snapshot.status & StatusFlags.READY
    wait_until(lambda: "the disk has less than" in records_harness.create_client().get("/").text)


def test_plc_changes_lots_and_receives_optics_warning(records_harness, line, tmp_path):
    (tmp_path / "target.png").write_bytes(encode_png(GOOD))
    (tmp_path / "dim.png").write_bytes(encode_png(GOOD - 30))
    line.start(line.create_simulated_station() | {"precision": "int8"}, records=RECORDS)
    line.synchronize()
    for lot in (70_000, 70_000, 8, 0):
        wait_until(lambda: line.master.write(CommandAddress.LOT, divmod(lot, 2**16)))  # noqa: B023
        line.trigger(2)
        assert line.wait_for_part(line.part_count).lot == lot
    records_harness.command("optics commission", tmp_path / "target.png")
    records_harness.command("optics check", tmp_path / "dim.png", status=1)
    line.wait_for_snapshot(lambda snapshot: snapshot.warnings & WarningFlags.OPTICS)
    stop_and_get_counts(line.station)
    expected_lots = ["70000"] * 4 + ["8"] * 2 + [""] * 2
    assert [row["lot"] for row in records_harness.export_csv()] == expected_lots
    lots = [
        (e["user"], e["summary"])
        for e in records_harness.export_csv("trail.csv")
        if e["kind"] == "lot"
    ]
    steps = ("70000 started", "70000 ended", "8 started", "8 ended")
    assert lots == [("plc", f"Lot {step}") for step in steps]


def test_brightness_drift_warns_plc_and_review_ui(records_harness, line, bundle, frames, is_good):
    for path in line.images.iterdir():
        path.unlink()
    for index, frame in enumerate(f for f, good in zip(frames, is_good, strict=True) if good):
        (line.images / f"{index}.png").write_bytes(encode_png((frame * 0.86).astype("uint8")))
    line.bundle = bundle
    line.start(line.create_simulated_station() | {"backend": "openvino"}, records=RECORDS)
    line.synchronize()
    for _ in range(10):
        line.trigger(20)
        line.wait_for_part(line.part_count)
    snapshot = line.wait_for_snapshot(lambda snapshot: snapshot.warnings & WarningFlags.DRIFT)
    assert snapshot.token and snapshot.totals.passed > 100
    wait_until(
        lambda: "top: brightness has drifted below" in records_harness.create_client().get("/").text
    )


def test_tightened_thresholds_apply_live_and_to_first_part_of_new_bundle(records_harness, line):
    for path in line.images.iterdir():
        path.write_bytes(encode_png(NEARLY))
    station = line.create_simulated_station() | {"precision": "int8"}
    line.start(station, records=RECORDS)
    line.synchronize()
    line.trigger(1)
    checksum = line.wait_for_part(1).checksum
    wait_until(lambda: count_parts(records_harness))
    client = records_harness.create_client()
    client.sign_in()
    client.change_thresholds(0.1, 0.8)
    line.wait_for_snapshot(lambda snapshot: snapshot.checksum != checksum)
    line.trigger(1)
    line.wait_for_part(2)
    stop_and_get_counts(line.station)

    new_bundle = write_tiny_bundle(line.images.parent / "new", brightness_threshold=100.001)
    line.start(station | {"bundle": str(new_bundle)}, records=RECORDS)
    line.synchronize()
    line.trigger(1)
    line.wait_for_part(1)
    stop_and_get_counts(line.station)
    rows = records_harness.export_csv()
    assert [row["verdict"] for row in rows] == ["pass", "review", "review"]
    assert rows[1]["bundle"] != rows[2]["bundle"]
