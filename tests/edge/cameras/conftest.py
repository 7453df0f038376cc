import ctypes
import subprocess

import pytest

from edge import InputError
from edge.cameras.introspection import load_gi_library

_CLONE_NEWNET = 0x40000000


def load_library_or_skip(*name_version_package):
    try:
        return load_gi_library(*name_version_package)
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture
def gstreamer():
    return load_library_or_skip("Gst", "1.0", "gir1.2-gstreamer-1.0")


@pytest.fixture
def aravis():
    """Aravis discovery broadcasts, so the test runs in a loopback-only network namespace."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original_namespace:  # noqa: PTH123
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip("needs to be root, for a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield load_library_or_skip("Aravis", "0.8", "gir1.2-aravis-0.8")
        finally:
            assert libc.setns(original_namespace.fileno(), _CLONE_NEWNET) == 0
