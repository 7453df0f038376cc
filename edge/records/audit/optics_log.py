"""Each station's optics reference and checks, as stored in the audit log."""

from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from edge.core.errors import InputError
from edge.quality.optics import OpticsMeasurement
from edge.records.storage import audit_log, lots
from edge.records.storage.audit_log import ChangeAttribution
from edge.records.storage.database import get_time_us, write_transaction

_DAY_US = 86_400e6


class OpticsCheck(msgspec.Struct, frozen=True):
    """A measurement, and how it deviates from the reference."""

    failures: list[str]
    measurement: OpticsMeasurement = msgspec.field(name="reading")


class OpticsState(NamedTuple):
    """The result of a station's latest optics check."""

    checked_us: int  # time of the last check or commissioning
    failures: list[str]

    def find_problem(self, interval_days: float) -> str | None:
        """Describe a failed check, or one older than `interval_days`; otherwise return None."""
        if self.failures:
            return f"the optics check failed ({'; '.join(self.failures)})"
        if get_time_us() - self.checked_us > interval_days * _DAY_US:
            return "the optics check is overdue"
        return None


def commission_optics(
    db: Connection, station: str, measurement: OpticsMeasurement, author: ChangeAttribution
) -> None:
    """Store `measurement` as the reference of `station`."""
    measurement.check_usable()
    with write_transaction(db):
        audit_log.append(db, "optics", station, measurement, author, lot=lots.get_open_lot(db))


def check_optics(
    db: Connection, station: str, measurement: OpticsMeasurement, author: ChangeAttribution
) -> OpticsCheck:
    """Compare `measurement` with the reference of `station`, and log the result."""
    with write_transaction(db):
        if not (reference := audit_log.get_current_value(db, "optics", station, OpticsMeasurement)):
            raise InputError(f"station {station!r} has no reference; run `optics commission`")
        check = OpticsCheck(measurement.find_failures(reference), measurement)
        audit_log.append(db, "optics_check", station, check, author, lot=lots.get_open_lot(db))
    return check


def read_states(db: Connection) -> dict[str, OpticsState]:
    """Return the state of each commissioned station, by name."""
    states = {}
    for station in audit_log.list_subjects(db, "optics"):
        commissioning = audit_log.get_latest_entry(db, "optics", station)
        last_check = audit_log.get_latest_entry(db, "optics_check", station)
        latest = max(filter(None, (commissioning, last_check)))
        check = None
        if latest is last_check:
            check = audit_log.get_current_value(db, "optics_check", station, OpticsCheck)
        states[station] = OpticsState(latest.time_us, check.failures if check else [])
    return states
