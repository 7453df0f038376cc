"""Running totals, updated as parts are stored, so that no request has to scan the parts."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from sqlite3 import Connection
from typing import Literal

from edge.records.storage.database import insert_rows

Kind = Literal[
    "verdict", "reason", "defect", "latency", "parts", "decision", "image", "evicted", "setup"
]
Tally = Counter[tuple[Kind, str]]
Totals = Mapping[str, Counter[str]]  # by kind, then by name

NOT_INSPECTED = "not_inspected"
VERDICTS = ("pass", "review", "reject", NOT_INSPECTED)
LATENCY_BOUNDS_MS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, float("inf"))
MINUTE_US = 60_000_000


def increment_totals(
    db: Connection, tally: Tally, lot: str | None, minute: int | None = None
) -> None:
    """Add `tally` to the overall totals and those of `lot`, and its verdicts to `minute`."""
    rows: list[tuple[object, ...]] = []
    for (kind, name), count in tally.items():
        rows += [("all", "", kind, name, count), ("lot", lot or "", kind, name, count)]
        if minute is not None and kind == "verdict":
            rows.append(("minute", minute, kind, name, count))
    insert_rows(db, "counts", rows, "ON CONFLICT DO UPDATE SET count = count + excluded.count")


def get_lot_totals(db: Connection, lot: str | None) -> Totals:
    """Return the totals of `lot`, or of the parts outside any lot if it is None."""
    return _read_totals(db, "lot", lot or "")


def get_overall_totals(db: Connection) -> Totals:
    """Return the totals of all parts."""
    return _read_totals(db, "all", "")


def get_verdicts_by_minute(db: Connection, minutes: range) -> list[Counter[str]]:
    """Return the verdict counts of each of `minutes`, counted from the Unix epoch."""
    verdicts: list[Counter[str]] = [Counter() for _ in minutes]
    query = "SELECT key, name, count FROM counts WHERE scope = 'minute' AND key BETWEEN ? AND ?"
    for minute, name, count in db.execute(query, (minutes[0], minutes[-1])):
        verdicts[minute - minutes[0]][name] = count
    return verdicts


def compute_yield(verdicts: Counter[str]) -> float | None:
    """Return the fraction of parts that passed. Uninspected parts count as not passed."""
    return verdicts["pass"] / verdicts.total() if verdicts.total() else None


def _read_totals(db: Connection, scope: str, key: str) -> Totals:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    query = "SELECT kind, name, count FROM counts WHERE scope = ? AND key = ? AND count"
    for kind, name, count in db.execute(query, (scope, key)):
        totals[kind][name] = count
    return totals
