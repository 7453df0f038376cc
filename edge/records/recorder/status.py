"""The runtime's status file, for the review UI. Its lock shows whether a runtime is running.

The first line is overwritten in place, so a full disk can still be reported through it.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from edge.core.errors import InputError

STATUS_FILE = "status.json"
_SIZE_BYTES = 32_768
_STALE_AFTER_S = 5
_LOCK_ATTEMPTS, _READ_ATTEMPTS = 50, 3


class RuntimeStatus(msgspec.Struct, frozen=True):
    """The state, faults and warnings that the line runtime last published."""

    state: list[str] = []
    faults: list[str] = []
    warnings: list[str] = []
    shadow: bool = False
    accepting: bool = True
    published_at: float = msgspec.field(default=0, name="shown_at")  # Unix time
    unknown_image_count: int = 0  # files with no row in the database, when the station started
    unknown_image_bytes: int = 0


class StatusFile:
    """The status file, locked exclusively by the one recorder that may write to `directory`."""

    def __init__(self, directory: Path) -> None:
        (directory / STATUS_FILE).touch()
        self._file = (directory / STATUS_FILE).open("r+b", buffering=0)
        # `is_station_running` holds the lock briefly, so retry.
        for _ in range(_LOCK_ATTEMPTS):
            if _try_lock(self._file, fcntl.LOCK_EX):
                return
            time.sleep(0.01)
        self._file.close()
        raise InputError(f"{directory}: another station records here; stop it, or change `path`")

    def write(self, status: RuntimeStatus) -> None:
        line = msgspec.json.encode(status) + b"\n"
        os.pwrite(self._file.fileno(), line.ljust(_SIZE_BYTES), 0)

    def close(self) -> None:
        self._file.close()


def is_station_running(directory: Path) -> bool:
    """Return whether a recorder has locked the status file in `directory`."""
    if not (directory / STATUS_FILE).exists():
        return False
    with (directory / STATUS_FILE).open("rb") as file:
        return not _try_lock(file, fcntl.LOCK_SH)


def read_status(directory: Path) -> RuntimeStatus | None:
    """Return the status, or None if no runtime is running or its status is stale."""
    if is_station_running(directory):
        for _ in range(_READ_ATTEMPTS):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # a torn read
                line = (directory / STATUS_FILE).read_bytes().partition(b"\n")[0]
                status = msgspec.json.decode(line, type=RuntimeStatus)
                return status if abs(time.time() - status.published_at) < _STALE_AFTER_S else None
    return None


def _try_lock(file: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
