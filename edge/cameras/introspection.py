"""Loads GStreamer and Aravis, which come from the system and not from pip."""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from edge.cameras.protocol import CameraError


def load_gi_library(name: str, version: str, package: str) -> Any:
    """Import `gi.repository.<name>`, or raise a CameraError that names the apt `package`."""
    # GStreamer exports libunwind's `_Unwind_*` symbols. A backend that is loaded later would mix
    # them with libgcc's, and abort at its first C++ exception.
    ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)
    try:
        importlib.import_module("gi").require_version(name, version)
        return importlib.import_module(f"gi.repository.{name}")
    except (ImportError, ValueError) as error:
        raise CameraError(
            f"{name} cannot be loaded ({error}); `apt install {package}`, and install flawgate "
            "with its [cameras] extra"
        ) from error


@contextmanager
def translate_glib_errors(subject: str, fix: str) -> Iterator[None]:
    """Raise GLib errors, which are RuntimeErrors, as CameraError("subject: cause; fix")."""
    try:
        yield
    except RuntimeError as error:
        raise CameraError(f"{subject}: {getattr(error, 'message', error)}; {fix}") from error
