"""The highest record number issued, kept outside `records.db` so that a restore cannot lower it."""

import os
from pathlib import Path

LAST_RECORD = "last-record"
_DIGIT_COUNT = 18


def read_last_record(directory: Path) -> int:
    """Return 0 if the file is missing or corrupt: the database and the images then decide."""
    path = directory / LAST_RECORD
    content = path.read_bytes().strip() if path.exists() else b""
    return int(content) if content.isdigit() and len(content) <= _DIGIT_COUNT else 0


def write_last_record(directory: Path, record: int) -> None:
    """Overwrite the file in place, with one synchronous write that needs no free disk block."""
    descriptor = os.open(directory / LAST_RECORD, os.O_WRONLY | os.O_CREAT | os.O_DSYNC, 0o666)
    with os.fdopen(descriptor, "wb") as file:
        file.write(b"%0*d\n" % (_DIGIT_COUNT, record))
        file.truncate()
