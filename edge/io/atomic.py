"""Writes files and directories atomically and durably."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from edge.core.errors import InputError

_TEMPORARY_SUFFIX = ".unfinished"


@contextmanager
def _create_sibling_directory(target: Path) -> Iterator[Path]:
    """Yield a temporary directory on `target`'s file system, where a rename is atomic."""
    ancestor = next(parent for parent in target.parents if parent.exists())
    with tempfile.TemporaryDirectory(_TEMPORARY_SUFFIX, f".{target.name}.", ancestor) as temporary:
        yield Path(temporary)
        _sync_directory(target.parent)


def _create_directory(directory: Path) -> None:
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    """A directory entry survives a power failure only once its directory has been synced."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # network shares do not support it
            raise
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(directory: Path) -> Iterator[int]:
    """Block until `directory` is locked, then delete a killed writer's temporary files in it.

    The kernel releases the lock when every copy of the yielded descriptor is closed.
    """
    _create_directory(directory)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        for leftover in directory.glob(f".*{_TEMPORARY_SUFFIX}"):
            shutil.rmtree(leftover)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _open_durable(path: Path) -> Iterator[BinaryIO]:
    """Without the sync, a power failure after a rename can leave an empty file."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_durably(path: Path, content: bytes) -> None:
    """Write `content` to `path` and sync it. Unlike `write_file`, this is not atomic."""
    with _open_durable(path) as file:
        file.write(content)


def write_file(path: Path, content: bytes) -> None:
    """Create or replace `path` atomically."""
    with stage_file(path) as file:
        file.write(content)


@contextmanager
def stage_file(path: Path) -> Iterator[BinaryIO]:
    """Yield an empty file that becomes `path` if the block ends without an error."""
    if path.is_dir():
        raise InputError(f"{path}: is a directory; give a file name")
    path = path.resolve()
    with _create_sibling_directory(path) as temporary:
        staged = temporary / path.name
        with _open_durable(staged) as file:
            yield file
        _create_directory(path.parent)
        staged.replace(path)


@contextmanager
def stage_directory(target: Path, replace: bool = False) -> Iterator[Path]:
    """Yield an empty directory that becomes `target` if the block ends without an error.

    Raises InputError if `target` is a file, or is not empty and `replace` is false.
    """
    if target.exists() and not (target.is_dir() and (replace or not any(target.iterdir()))):
        raise InputError(f"{target}: exists already; remove it or choose another output directory")
    target = target.resolve()
    with _create_sibling_directory(target) as temporary:
        staging, previous = temporary / "new", temporary / "previous"
        staging.mkdir()
        yield staging
        for directory, _, _ in os.walk(staging):
            _sync_directory(Path(directory))
        _create_directory(target.parent)
        if target.exists():
            target.rename(previous)
        try:
            staging.rename(target)
        except BaseException:
            if previous.exists():
                previous.rename(target)
            raise
