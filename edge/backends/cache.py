"""The on-disk cache of engines, kernel timings and variant selections."""

import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from edge.io.atomic import lock_directory, write_file
from edge.io.hashing import compute_sha256

MAX_BYTES = 2 * 2**30  # without a limit, updates eventually fill a small disk


def get_cache_directory() -> Path:
    """Return the cache's directory, under `XDG_CACHE_HOME` or `~/.cache`."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root.absolute() / "flawgate" / "engines"


def get_entry_path(kind: str, *key: object) -> Path:
    """Return the path for `key`, which is hashed by its `repr`. `kind` is the file extension."""
    return get_cache_directory() / f"{compute_sha256(repr(key).encode())}.{kind}"


def lock_cache() -> AbstractContextManager[int]:
    """Take the lock that every writer must hold. The context yields its file descriptor."""
    return lock_directory(get_cache_directory())


def read_entry(path: Path) -> bytes:
    """Return the content, or no bytes if it is unreadable or corrupt, which can crash TensorRT."""
    try:
        digest, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return b""
    with suppress(OSError):  # a read-only cache is still usable
        os.utime(path)
    return content if digest == compute_sha256(content).encode() else b""


def try_write_entry(path: Path, content: bytes) -> None:
    """Write an entry that only saves time, ignoring a full or read-only disk."""
    with suppress(OSError), lock_cache():
        write_entry(path, content)


def write_entry(path: Path, content: bytes) -> None:
    """Write `content` with its hash, after evicting the least recently used engines to fit it."""
    free_bytes = MAX_BYTES - len(content)
    for entry in sorted(path.parent.glob("*.engine"), key=os.path.getmtime, reverse=True):
        free_bytes -= entry.stat().st_size
        if free_bytes < 0:
            entry.unlink()
    write_file(path, compute_sha256(content).encode() + b"\n" + content)
