"""What the recorder stores, and how it handles disk limits and errors."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from edge.core.errors import InputError
from edge.core.part import Part, StationResult
from edge.core.result import Reason, Verdict
from edge.records.recorder import batch, recorder
from edge.records.storage.database import connect
from edge.records.storage.image_store import load_image
from tests.edge.records.harness import BAD, DOUBTFUL, GOOD, NEARLY
from tests.support.line import wait_until

BLOCK_MB = 0.004096  # a tiny frame's file


def list_image_files(records_harness):
    return {
        str(path.relative_to(records_harness.records))
        for path in records_harness.records.rglob("*.tiff")
    }


def test_part_is_stored_with_verdict_model_and_detections(records_harness):
    with records_harness.recording() as active_recorder:
        active_recorder.set_lot(7)
        records_harness.record_images(GOOD, DOUBTFUL, BAD)
        active_recorder.set_lot(0)
        active_recorder.record(
            Part(2**32 - 1, None, Reason.LATE, None, [StationResult("top", None, Reason.LATE)])
        )
    rows = records_harness.export_csv()
    columns = ("part_id", "lot", "verdict", "reason", "latency_ms")
    assert [tuple(map(row.get, columns)) for row in rows] == [
        ("1", "7", "pass", "good", "4.0"),
        ("2", "7", "review", "defect", "4.0"),
        ("3", "7", "reject", "defect", "4.0"),
        ("4294967295", "", "not_inspected", "late", ""),
    ]
    hashes = records_harness.inspector.bundle.sha256, records_harness.inspector.engine_sha256
    assert {(row["bundle"], row["engine"]) for row in rows[:3]} == {hashes}
    assert json.loads(rows[2]["detections"]) == [
        {"class": "dark", "score": 1.0, "box_xyxy": [0, 0, 16, 16]}
    ]


def test_part_with_two_stations_stores_one_view_each(records_harness):
    with records_harness.recording() as active_recorder:
        views = [records_harness.view(GOOD), records_harness.view(BAD)._replace(station="side")]
        active_recorder.record(Part(1, Verdict.REJECT, Reason.DEFECT, 0.01, views))
    columns = [
        (row["station"], row["station_verdict"], row["verdict"])
        for row in records_harness.export_csv()
    ]
    assert columns == [("top", "pass", "reject"), ("side", "reject", "reject")]
    assert len(list_image_files(records_harness)) == 2


def test_every_pixel_format_is_stored_losslessly(records_harness):
    rng = np.random.default_rng(0)
    images = [
        rng.integers(0, np.iinfo(kind).max, (33, 50, *channels), kind, endpoint=True)[:, ::step]
        for kind in (np.uint8, np.uint16)
        for channels in ((), (3,), (4,))
        for step in (1, 2)
    ]
    records_harness.run(*images)
    client = records_harness.create_client()
    for image, row in zip(images, records_harness.export_csv(), strict=True):
        stored = load_image(records_harness.records, row["image"])
        assert stored.dtype == image.dtype and np.array_equal(stored, image)
        for route in ("image", "thumbnail"):
            assert client.get(f"/frames/{row['record']}/0/{route}").status_code == 200


def test_pass_sampling_does_not_alias_with_period_10(records_harness):
    records_harness.configure(pass_sample=0.1)
    records_harness.run(*[GOOD] * 1000, DOUBTFUL, BAD)
    sampled = records_harness.query_column("SELECT record FROM images WHERE shelf = 'pass'")
    assert 98 <= len(sampled) <= 102 and {record % 10 for record in sampled} == {*range(10)}
    query = "SELECT record FROM images WHERE shelf != 'pass' ORDER BY 1"
    assert records_harness.query_column(query) == [1001, 1002]


def test_reject_burst_stays_in_budget_and_keeps_review_queue(records_harness):
    records_harness.configure(image_budget_mb=20.5 * BLOCK_MB)
    records_harness.run(*[DOUBTFUL] * 5)
    for _ in range(6):
        records_harness.run(*[BAD] * 10)
    review_records = records_harness.query_column(
        "SELECT record FROM images WHERE shelf = 'review'"
    )
    assert review_records == [1, 2, 3, 4, 5]
    assert list_image_files(records_harness) == set(
        records_harness.query_column("SELECT path FROM images")
    )
    assert 18 <= len(list_image_files(records_harness)) <= 20
    assert "images/0/65-0.tiff" in list_image_files(records_harness)
    records_harness.configure(image_budget_mb=4.5 * BLOCK_MB)
    records_harness.run()
    assert len(list_image_files(records_harness)) == 4
    assert len(records_harness.export_csv()) == 65


def test_expired_parts_are_deleted_after_their_images_and_counted(records_harness):
    records_harness.configure(keep_parts=5, pass_sample=0, image_budget_mb=1.5 * BLOCK_MB)

    def record_and_list(*images):
        records_harness.record_images(*images)
        wait_until(
            lambda: (
                records_harness.query_column("SELECT max(record) FROM parts")
                == [records_harness.part_count]
            )
        )
        return records_harness.query_column("SELECT record FROM parts")

    with records_harness.recording() as active_recorder:
        active_recorder.set_lot(1)
        record_and_list(BAD, *[GOOD] * 19)
        assert record_and_list(GOOD) == [1, *range(16, 22)]
        assert record_and_list(BAD) == [*range(17, 23)]
    report = records_harness.json("records report", 1)
    assert (report["parts"], report["deleted_parts"]) == (22, 16)
    gap, *rows = records_harness.export_csv()
    assert (gap["verdict"], gap["detail"][:8], len(rows)) == ("gap", "16 parts", 6)
    assert records_harness.query_column("SELECT count(*) FROM views") == [6]


def test_locked_database_buffers_parts_and_records_overflow_gap(records_harness, monkeypatch):
    monkeypatch.setattr(batch, "MAX_PENDING_PARTS", 10)
    monkeypatch.setattr(recorder, "MAX_LAG_S", 0.1)
    with records_harness.recording() as active_recorder:
        with closing(connect(records_harness.records)) as other:
            other.execute("BEGIN IMMEDIATE")
            records_harness.record_images(GOOD)
            wait_until(lambda: not active_recorder.is_accepting)
            records_harness.record_images(*[GOOD] * 50)
        monkeypatch.setattr(recorder, "MAX_LAG_S", 30)
        wait_until(lambda: active_recorder.is_accepting)
    stored, gaps = (
        records_harness.query_column("SELECT part_id FROM parts"),
        records_harness.json("records verify")["gaps"],
    )
    assert stored == sorted(stored) and {gap["cause"] for gap in gaps} == {"overflow"}
    assert len(stored) + sum(gap["parts"] for gap in gaps) == 51


def test_image_write_error_faults_but_loses_no_part(records_harness, caplog, monkeypatch):
    monkeypatch.setattr(recorder, "STORE_INTERVAL_S", 600)  # only the final flush runs
    records_harness.records.mkdir()
    (records_harness.records / "images").write_text("not a directory")
    records_harness.run(*[BAD] * 200, lot=1)
    assert [row["verdict"] for row in records_harness.export_csv()] == ["reject"] * 200
    assert "parts cannot be recorded" in caplog.text
    assert records_harness.json("records report", 1)["images_not_kept"] == 200


@pytest.mark.parametrize("replaced", [False, True])
def test_moved_database_stops_recorder_accepting(records_harness, replaced):
    with records_harness.recording() as active_recorder:
        wait_until(lambda: active_recorder.is_accepting)
        (records_harness.records / "records.db").rename(records_harness.directory / "taken.db")
        if replaced:
            shutil.copy(
                records_harness.directory / "taken.db", records_harness.records / "records.db"
            )
        assert wait_until(lambda: not active_recorder.is_accepting)


def test_second_recorder_in_directory_is_rejected(records_harness):
    with (
        records_harness.recording(),
        pytest.raises(InputError, match="another station records here"),
    ):
        recorder.Recorder(records_harness.config, shadow=False)


def test_in_flight_part_is_stored_with_its_original_thresholds(records_harness):
    with records_harness.recording():
        in_flight_result = records_harness.view(NEARLY)
        wait_until(lambda: records_harness.query_column("SELECT 1 FROM setups"))
        client = records_harness.create_client()
        client.sign_in()
        client.change_thresholds(0.1, 0.8)
        wait_until(lambda: records_harness.view(NEARLY).verdict == "review")
        records_harness.hand_over(in_flight_result)
        records_harness.record_images(NEARLY)
    records_harness.run(NEARLY)  # the thresholds persist across a restart
    assert records_harness.sql(
        "SELECT verdict, json_extract(classes, '$[1].review_from') FROM views "
        "JOIN setups ON id = setup ORDER BY record"
    ) == [("pass", 0.5), ("review", 0.1), ("review", 0.1)]


def test_nan_score_is_stored_and_shown(records_harness):
    with records_harness.recording():
        view = records_harness.view(BAD)
        scores = np.full(2, np.nan, np.float32)
        result = replace(view.result, reason=Reason.NOT_FINITE, class_scores=scores)
        records_harness.hand_over(view._replace(reason=Reason.NOT_FINITE, result=result))
    assert [row["reason"] for row in records_harness.export_csv()] == ["not_finite"]
    assert records_harness.create_client().get("/frames/1/0").status_code == 200
