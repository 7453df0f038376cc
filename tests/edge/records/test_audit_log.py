"""The audit log records every change, and verification detects any tampering."""

import sqlite3
from contextlib import closing

import pytest

from edge.core.errors import CheckError
from edge.records.storage import audit_log
from edge.records.storage.database import open_database, write_transaction
from tests.edge.records.harness import BAD, DOUBTFUL, GOOD, QA
from tests.support.line import wait_until
from tests.support.tiny_bundle import write_tiny_bundle


@pytest.fixture
def populated_records(records_harness):
    records_harness.run(GOOD, DOUBTFUL, BAD, lot=1)
    records_harness.decide(2, "good")
    client = records_harness.create_client()
    client.sign_in()
    client.change_thresholds(0.3, 0.8)
    return records_harness


def test_audit_log_entry_has_user_time_values_and_reason(populated_records, tmp_path):
    first = populated_records.inspector.bundle.sha256
    populated_records.run()  # the same model again is no change
    populated_records.bundle = write_tiny_bundle(tmp_path / "other", brightness_threshold=120)
    with populated_records.recording() as recorder:
        recorder.attach(
            "top", populated_records.model, recipe=2, user="engineer", reason="a new product"
        )
    entries = populated_records.export_csv("trail.csv")
    kinds = ["mode", "recipe", "model", "lot", "decision", "thresholds", "model", "recipe"]
    kinds[7:7] = ["ceilings", "thresholds"]  # carried over to the new bundle
    assert [entry["kind"] for entry in entries] == kinds
    thresholds, model, ceilings, _, recipe = entries[-5:]
    assert ceilings["summary"].endswith(": dark review from 0.3")
    assert (thresholds["user"], thresholds["why"]) == ("qa", "a test")
    assert thresholds["summary"].endswith("dark review from 0.5 → 0.3")
    assert first in model["old"] and populated_records.inspector.bundle.sha256 in model["new"]
    assert [recipe[key] for key in ("user", "old", "new")] == ["engineer", "1", "2"]
    assert all(entry["time"].endswith("Z") and entry["why"] for entry in entries)


def test_verify_chain_detects_any_edited_or_deleted_row(populated_records):
    entries = populated_records.json("records verify")["entries"]
    edits = [
        f"UPDATE trail SET {field} = '1' || coalesce({field}, '')"
        for field in audit_log.Entry._fields
    ]
    with open_database(populated_records.records) as db:
        for number in range(1, entries + 1):
            for statement in (*edits, "DELETE FROM trail"):
                with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
                    db.backup(copy)
                    copy.execute(f"{statement} WHERE number = {number}")
                    with pytest.raises(CheckError, match=r"deleted|edited"):
                        audit_log.verify_chain(copy)
    assert entries == 6


def test_edited_entry_is_reported_by_cli_and_review_ui(populated_records):
    assert "chain broken" not in populated_records.create_client().get("/trail").text
    populated_records.sql("UPDATE trail SET user = 'someone else' WHERE number = 5")
    assert "trail entry 5 was edited" in populated_records.command("records verify", status=1)
    assert populated_records.create_client().get("/trail").text.count("chain broken") == 1


def test_verify_with_known_head_detects_rewritten_chain(populated_records):
    known_head = populated_records.json("records verify")["head"]
    populated_records.decide(3, "good")
    populated_records.command("records verify", "--head", known_head)
    with open_database(populated_records.records) as db, write_transaction(db):
        db.execute("DELETE FROM trail WHERE number > 4")
        db.execute("UPDATE trail_head SET (number, hash) = (SELECT max(number), hash FROM trail)")
        audit_log.append(db, "mode", "", "gating", QA)
    populated_records.command("records verify")
    assert "rewritten" in populated_records.command(
        "records verify", "--head", known_head, status=1
    )


def test_edited_thresholds_are_never_applied(populated_records):
    with populated_records.recording() as recorder:
        populated_records.sql(
            "UPDATE trail SET new = replace(new, '0.3', '0.7') WHERE kind = 'thresholds'"
        )
        populated_records.decide(
            3, "good"
        )  # the recorder reloads the audit log only when its head changes
        wait_until(lambda: not recorder.is_accepting)
        assert populated_records.view(DOUBTFUL).verdict == "review"
    with pytest.raises(CheckError, match="entry 6 was edited"), populated_records.recording():
        pass
    client = populated_records.create_client()
    client.sign_in()
    client.change_thresholds(0.4, 0.8)
    with populated_records.recording():
        assert populated_records.inspector.classes[1].review_from == 0.4
