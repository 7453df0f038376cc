"""Errors that a user can act on. The commands print them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A file, setting or device cannot be used. The message names it, the cause and the fix."""


class CheckError(RuntimeError):
    """The input was valid, but the result failed a check, so it is not used."""


@contextmanager
def prefix_errors_with_path(path: Path | str) -> Iterator[None]:
    """Prefix `path` to each InputError and CheckError that the block raises."""
    try:
        yield
    except (InputError, CheckError) as error:
        raise type(error)(f"{path}: {error}") from error
