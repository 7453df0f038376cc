"""Unknown images, record numbering and eviction."""

import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from tests.edge.records.harness import BAD, DOUBTFUL, GOOD
from tests.support.line import wait_until

BLOCK_MB = 0.004096  # the file of one tiny frame


def read_images(records_harness):
    paths = records_harness.records.rglob("*.tiff")
    return {str(path.relative_to(records_harness.records)): path.read_bytes() for path in paths}


def back_up_database(records_harness):
    backup_path = records_harness.directory / "backup.db"
    source_path = records_harness.records / "records.db"
    with (
        closing(sqlite3.connect(source_path)) as source,
        closing(sqlite3.connect(backup_path)) as backup,
    ):
        source.backup(backup)
    return backup_path


def run_batch(records_harness, *images, lot=0):
    """Store all of `images` in one batch, as a fast line does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edge.records.recorder.recorder.STORE_INTERVAL_S", 600)
        records_harness.run(*images, lot=lot)


@pytest.mark.parametrize("loss", ["stopped backup", "running backup", "moved aside", "emptied"])
def test_start_on_older_database_keeps_images_and_record_numbers(records_harness, loss, caplog):
    records_harness.configure(pass_sample=0, image_budget_mb=8.5 * BLOCK_MB)
    with records_harness.recording():
        records_harness.record_images(BAD, BAD)
        wait_until(lambda: records_harness.query_column("SELECT max(record) FROM parts") == [2])
        backup_path = back_up_database(records_harness)
    if loss == "stopped backup":
        back_up_database(records_harness)
    records_harness.run(*[DOUBTFUL] * 5, GOOD, GOOD, GOOD)  # the passes have no image
    images = read_images(records_harness)
    (records_harness.records / "records.db").unlink()
    if loss.endswith("backup"):
        shutil.copy(backup_path, records_harness.records / "records.db")
        del (
            images["images/0/1-0.tiff"],
            images["images/0/2-0.tiff"],
        )  # known, so they may be evicted
    elif loss == "emptied":
        (records_harness.records / "records.db").touch()

    records_harness.run()
    run_batch(records_harness, *[BAD] * 8)
    run_batch(records_harness, *[BAD] * 8)
    assert images.items() <= read_images(records_harness).items()
    assert records_harness.query_column("SELECT record FROM parts WHERE record > 2") == [
        *range(11, 27)
    ]
    assert records_harness.query_column("SELECT count(*) FROM images") == [8]  # the full budget
    verified = records_harness.json("records verify")
    assert verified["unknown_images"] == sorted(images)
    assert f"{len(images)} images" in caplog.text
    expected_gaps = {"stopped backup": [("restore", 8)], "running backup": [("crash", None)]}
    assert [(gap["cause"], gap["parts"]) for gap in verified["gaps"]] == expected_gaps.get(loss, [])
    with records_harness.recording() as recorder:
        client, metric = records_harness.create_client(), f"flawgate_unknown_images {len(images)}"
        wait_until(
            lambda: recorder.publish_status([], [], []) or metric in client.get("/metrics").text
        )
        assert "Unknown images" in client.get("/").text


@pytest.mark.parametrize("content", [None, b"", b"\0" * 19, b"9" * 40])
def test_numbering_without_valid_last_record_file_continues_after_images(records_harness, content):
    records_harness.run(BAD, BAD, BAD)
    (records_harness.records / "records.db").unlink()
    (records_harness.records / "last-record").unlink(missing_ok=True)
    if content is not None:
        (records_harness.records / "last-record").write_bytes(content)
    for name in ("7 (copy)-0.tiff", "99999-0.tiff", "notes.txt"):
        (records_harness.records / "images/0" / name).write_text("not the station's")
    records_harness.run(BAD)
    assert (
        records_harness.query_column("SELECT record FROM parts") == [4]
        and len(read_images(records_harness)) == 6
    )
    assert int((records_harness.records / "last-record").read_text()) == 4


def test_image_copied_in_while_recording_is_not_overwritten(records_harness):
    with records_harness.recording() as recorder:
        recorder.set_lot(1)
        (records_harness.records / "images/0").mkdir(parents=True)
        (records_harness.records / "images/0/1-0.tiff").write_bytes(b"from a backup")
        records_harness.record_images(BAD)
    assert read_images(records_harness) == {"images/0/1-0.tiff": b"from a backup"}
    assert records_harness.json("records report", 1)["images_not_kept"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_eviction_keeps_decided_images_and_counts_the_others(records_harness, seed):
    rng = random.Random(seed)
    records_harness.configure(image_budget_mb=12.5 * BLOCK_MB)
    run_batch(records_harness, *[DOUBTFUL] * 9, lot=1)
    for record in range(1, 10):
        records_harness.decide(record, "good")
    frame_counts = Counter({1: 9})
    for lot in (1, 2, 2, 3):
        images = rng.choices([GOOD, DOUBTFUL, BAD], k=rng.randint(1, 20))
        run_batch(records_harness, *images, lot=lot)
        frame_counts[lot] += len(images)
    assert records_harness.query_column("SELECT count(*) FROM images WHERE shelf = 'decided'") == [
        9
    ]
    assert len(read_images(records_harness)) <= 12
    stored_counts = Counter(int(row["lot"]) for row in records_harness.export_csv() if row["image"])
    for lot, frame_count in frame_counts.items():
        report = records_harness.json("records report", lot)
        lost_count = report["images_not_kept"] + sum(report["images_evicted"].values())
        assert stored_counts[lot] + lost_count == frame_count


@pytest.mark.parametrize("keep_parts", [1, 1000])
def test_evicted_decided_images_are_shown_everywhere(records_harness, tmp_path, keep_parts):
    records_harness.run(*[DOUBTFUL] * 6, BAD, lot=1)
    for record in range(1, 7):
        records_harness.decide(record, "good")
    records_harness.configure(image_budget_mb=4.5 * BLOCK_MB, keep_parts=keep_parts)
    run_batch(records_harness, BAD, GOOD)  # the lower budget evicts two; these frames displace none
    run_batch(records_harness, DOUBTFUL, DOUBTFUL)  # a frame to review displaces one
    assert records_harness.query_column("SELECT record FROM images WHERE shelf = 'decided'") == [
        4,
        5,
        6,
    ]
    assert "Images evicted: 1 reject, 3 decided" in records_harness.command("records report", 1)
    exported = records_harness.json("feedback", "-o", tmp_path / "out", "--lot", 1)
    assert exported["left_out"] == {"evicted by image_budget_mb": 3}
    client = records_harness.create_client()
    assert "Images evicted: 1 reject, 3 decided" in client.get("/lots/report?lot=1").text
    assert "Decided images evicted: 3." in client.get("/").text
    assert 'images_evicted_total{category="decided"} 3' in client.get("/metrics").text
    records_harness.configure(image_budget_mb=0.5 * BLOCK_MB)
    records_harness.run()
    assert "6 evicted" in records_harness.command("feedback", "-o", tmp_path / "none", status=2)
