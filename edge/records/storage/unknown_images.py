"""Finds image files that have no row in `records.db`.

A restored or replaced database leaves them, and so does a crash between a file and its commit.
They may be the only evidence of a part, so the station never deletes or overwrites one.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from edge.records.storage.image_store import RECORDS_PER_DIRECTORY, format_image_path

_FILE_NAME = re.compile(r"([0-9]{1,15})-([0-9]{1,3})\.tiff")


class UnknownImage(NamedTuple):
    """An image file that has no database row."""

    record: int
    path: str  # relative to the records directory
    size_bytes: int
    modified_s: float


def find_unknown_images(db: Connection, directory: Path) -> list[UnknownImage]:
    """Return the unknown images in record order, ignoring names that the recorder never writes."""
    return sorted(
        image
        for subdirectory in directory.glob("images/*")
        if re.fullmatch("[0-9]{1,11}", subdirectory.name)
        for image in _scan_directory(db, subdirectory)
    )


def describe_unknown_images(images: Sequence[UnknownImage]) -> str:
    """Summarize a non-empty, sorted list of unknown images in one sentence."""
    return (
        f"{len(images)} images ({sum(image.size_bytes for image in images) / 1e6:.1f} MB, records "
        f"{images[0].record} to {images[-1].record}) are not in records.db; they are kept, outside "
        "image_budget_mb, and `records verify --json` lists them"
    )


def _scan_directory(db: Connection, subdirectory: Path) -> Iterator[UnknownImage]:
    first_record = int(subdirectory.name) * RECORDS_PER_DIRECTORY
    query = "SELECT path FROM images WHERE record >= ? AND record < ?"
    known_paths = {
        path for (path,) in db.execute(query, (first_record, first_record + RECORDS_PER_DIRECTORY))
    }
    # A running station may evict a file, or an emptied directory, during the scan.
    for name in next(os.walk(subdirectory), ("", [], []))[2]:
        path = f"images/{subdirectory.name}/{name}"
        if path in known_paths or not (match := _FILE_NAME.fullmatch(name)):
            continue
        if path == format_image_path(int(match[1]), int(match[2])):
            with suppress(FileNotFoundError):
                status = (subdirectory / name).stat()
                yield UnknownImage(int(match[1]), path, status.st_size, status.st_mtime)
