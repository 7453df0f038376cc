"""Decodes users' text files and file names."""

import os
from pathlib import Path

from edge.core.errors import InputError


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path` without its BOM. Raises InputError for other encodings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def format_path(path: Path) -> str:
    """Return `path` with invalid UTF-8 bytes escaped, so that it can be written as JSON."""
    return os.fsencode(path).decode(errors="backslashreplace")
