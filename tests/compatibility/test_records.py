"""Records of schema 1 and an update store, as 24889b3 wrote them, and the review server's URLs."""

import base64
import csv
import hashlib
import io
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import ANY

import cv2
import numpy as np
import pytest

from tests.compatibility.conftest import (
    PASSWORD,
    USER,
    assert_contains,
    assert_json_keys,
    read_json,
    run_command,
    run_edge,
    start_review_server,
    start_station,
    stop_command,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("workspace")

AUTHOR = ("--user", USER, "--why", "compatibility test")
WIRES = ("top.wire", "side.wire")
METRIC_TYPES = {
    "counter": "parts_total reasons_total defects_total images_not_kept_total",
    "histogram": "latency_seconds",
    "gauge": "station_up recording faults warnings raised review_queue gaps disk_free_bytes "
    "model_info",
}


def assert_same_csv(content, expected_rows_path, keep_row=lambda row: True):
    """The released columns come first, in order. Prose that is not stored may be reworded."""
    assert content.startswith(b"\xef\xbb\xbf")
    actual, expected = (
        csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))
        for data in (content, Path(expected_rows_path).read_bytes())
    )
    assert actual.fieldnames[: len(expected.fieldnames)] == expected.fieldnames
    expected_rows = list(filter(keep_row, expected))
    for row in expected_rows:
        row.pop("summary", None)
        if row.get("verdict") == "gap":
            del row["detail"]
    assert_contains(list(actual), expected_rows)


def read_tables(columns_by_table=None):
    """Return the column names and the rows of each table in records.db."""
    with closing(sqlite3.connect("records/records.db")) as database:
        columns_by_table = columns_by_table or {
            table: [column[1] for column in database.execute(f"PRAGMA table_info({table})")]
            for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        }
        return columns_by_table, {
            table: set(database.execute(f"SELECT {', '.join(columns)} FROM {table}"))
            for table, columns in columns_by_table.items()
        }


def compute_bundle_hash(directory):
    return hashlib.sha256(Path(directory, "manifest.json").read_bytes()).hexdigest()


def test_stored_lots_and_report_keep_counts():
    assert_contains(run_edge("records", "lots", "line.toml"), read_json("expected/lots.json"))
    expected = read_json("expected/report.json")
    for change in expected["changes"]:
        change["what"] = ANY  # prose
    assert_contains(run_edge("records", "report", "line.toml", "41"), expected)


def test_stored_trail_verifies_until_edited():
    expected = read_json("expected/verify.json")
    arguments = ("records", "verify", "line.toml", "--head", expected["head"])
    assert_contains(run_edge(*arguments), expected)
    with closing(sqlite3.connect("records/records.db")) as database, database:
        database.execute("UPDATE trail SET why = 'edited' WHERE number = 3")
    run_command("flawgate-edge", *arguments, exit_codes=(1,))


def test_stored_records_export_same_csv():
    assert_json_keys("records export", run_edge("records", "export", "line.toml", "-o", "all"))
    for name in ("parts.csv", "trail.csv"):
        assert_same_csv(Path("all", name).read_bytes(), f"expected/export/{name}")
    output = run_edge("records", "export", "line.toml", "-o", "lot", "--lot", "41")
    assert {"parts.csv", "trail.csv", "report.txt"} <= set(output["files"])


def test_stored_decisions_export_same_dataset():
    output = run_edge("feedback", "line.toml", "--station", "top", "-o", "feedback")
    assert_contains(output, read_json("expected/feedback.json"))
    expected_paths = sorted(Path("expected/feedback").glob("*/train/*"))
    paths = sorted(Path("feedback").glob("*/train/*"))
    assert [Path("expected", path) for path in paths] == expected_paths
    assert len(paths) == 6
    for path, expected_path in zip(paths, expected_paths, strict=True):
        if path.suffix == ".txt":
            assert path.read_text() == expected_path.read_text()
        else:
            assert np.array_equal(cv2.imread(str(path)), cv2.imread(str(expected_path)))


def test_replay_applies_stored_thresholds_to_stored_images():
    output = run_edge("replay", "line.toml", "bundle-2", "--station", "top")
    assert_contains(output, read_json("expected/replay.json"))


def test_optics_check_uses_stored_reference():
    check = ("optics", "check", "line.toml", "--station", "top", *AUTHOR)
    output = run_edge(*check, "frames/0-good.png")
    assert_json_keys("optics check", output)
    assert output["failures"] == []
    assert run_edge(*check, "frames/4-dark.png", exit_codes=(1,))["failures"]
    commission = ("optics", "commission", "line.toml", "--station", "side", *AUTHOR)
    assert_json_keys("optics commission", run_edge(*commission, "frames/0-good.png"))


def test_users_commands_extend_stored_users():
    added = run_edge("users", "add", "line.toml", "second", *AUTHOR, input="another password\n")
    assert_contains(added, {"user": "second"})
    assert_contains(run_edge("users", "list", "line.toml"), {"users": [USER, "second"]})
    assert_contains(run_edge("users", "remove", "line.toml", "second", *AUTHOR), {"user": "second"})


def test_station_appends_to_stored_records_with_stored_thresholds():
    columns_by_table, released_rows = read_tables()
    images = {path: path.read_bytes() for path in Path("records/images").rglob("*.tiff")}
    assert len(images) == 32
    with start_station("line.toml", wires=WIRES) as plc:
        registers = plc.synchronise()
        assert registers[57] == 24093
        assert registers[58:60] == list(divmod(1_000_000_002, 2**16))
        # The bundle's own thresholds would send the last part to review.
        assert plc.feed_parts(8)[24] == 0b0001_0000
        stop_command(plc.process)
    assert {path: path.read_bytes() for path in images} == images
    _, rows = read_tables(columns_by_table)
    for table in ("parts", "views", "images", "setups", "gaps", "trail", "users"):
        assert released_rows[table] <= rows[table], table
    assert sorted(row[0] for row in rows["parts"]) == list(range(1, 25))
    run_edge("records", "verify", "line.toml", "--head", read_json("expected/verify.json")["head"])


def test_review_server_serves_released_urls_after_stored_sign_in():
    paths = (
        "/ /live/now /live/lamp /parts /parts?id=70001 /lots /lots/report?lot=41 /trail "
        "/trail?kind=decision /thresholds /review/review /review/reject /review/pass "
        "/review/decided /frames/2/0 /frames/2/1?shelf=reject /frames/2/0/thumbnail "
        "/thresholds/preview?station=top&review-0=0.3&reject-0=0.5&review-1=0.5&reject-1=0.8"
    )
    with start_review_server("line.toml", "--sign-in") as client:
        assert "/sign-in" in client.request("/trail").url
        assert client.request("/metrics").status == 401
        credentials = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        response = client.request("/metrics", headers={"Authorization": f"Basic {credentials}"})
        assert response.status == 200
        assert client.sign_in("wrong password").status == 401
        assert client.sign_in().status == 200
        for path in paths.split():
            response = client.request(path)
            assert response.status == 200, path
            assert "/sign-in" not in response.url, path
        image = np.frombuffer(client.request("/frames/2/0/image").body, np.uint8)
        assert np.array_equal(cv2.imdecode(image, cv2.IMREAD_COLOR), cv2.imread("frames/1-red.png"))
        content = client.request("/lots/parts.csv?lot=41").body
        assert_same_csv(content, "expected/export/parts.csv", lambda row: row["lot"] == "41")


def test_metrics_keep_names_labels_and_stored_totals():
    expected = read_json("expected/metrics.json") | {"flawgate_disk_free_bytes": ANY}
    with start_review_server("line.toml") as client:
        samples, types = client.read_metrics()
        assert_contains(samples, expected)
        for metric_type, names in METRIC_TYPES.items():
            assert_contains(types, {f"flawgate_{name}": metric_type for name in names.split()})
        with start_station("line.toml", wires=WIRES) as plc:
            plc.synchronise()
            running = 'flawgate_raised{kind="state",text="running"}'
            wait_until(lambda: running in client.read_metrics()[0], plc.process)
            samples, _ = client.read_metrics()
    assert samples["flawgate_station_up"] == samples["flawgate_recording"] == samples[running] == 1


def test_stored_store_lists_and_opens_current_bundle():
    output = run_edge("bundles", "line.toml", "--station", "top")
    assert_contains(output, read_json("expected/bundles.json"))
    output = run_edge("inspect", "store", "frames", "--backend", "onnxruntime")
    assert output["bundle"] == compute_bundle_hash("bundle-2")


def test_update_and_rollback_keep_store_json_keys():
    line_text = Path("line.toml").read_text().partition("[records]")[0]
    Path("line.toml").write_text(line_text.replace('"store"', '"new-store"'))
    # The same bundle under another hash.
    manifest_path = Path("bundle-1").copy("copy") / "manifest.json"
    manifest_path.write_text(manifest_path.read_text() + "\n")
    first_hash, second_hash = map(compute_bundle_hash, ("bundle-1", "copy"))
    Path("copy/manifest.sha256").write_text(f"{second_hash}  manifest.json\n")
    for bundle_name in ("bundle-1", "copy"):
        state = run_edge("update", "line.toml", bundle_name, "--station", "top", *AUTHOR)
    assert_contains(state, {"current": second_hash, "earlier": [first_hash], "on_trial": True})
    for document in (state, read_json("new-store/store.json")):
        assert_json_keys("store.json", document)
    state = run_edge("rollback", "line.toml", "--station", "top", *AUTHOR)
    assert_contains(state, {"current": first_hash, "change": {"user": USER, "why": AUTHOR[-1]}})


def test_stored_store_switches_between_cropped_and_uncropped_bundles():
    """Both bundles are builds of one model on one dataset, so they are the same product."""
    first_hash, second_hash = map(compute_bundle_hash, ("bundle-1", "bundle-2"))
    assert run_edge("rollback", "line.toml", "--station", "top", *AUTHOR)["current"] == first_hash
    state = run_edge("update", "line.toml", "bundle-2", "--station", "top", *AUTHOR)
    assert_contains(state, {"current": second_hash, "earlier": [first_hash]})
