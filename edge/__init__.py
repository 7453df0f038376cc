"""The device runtime: bundles, inference, cameras and the PLC link."""

import os

# OpenCV reads this once, on import, and then rejects a larger image from its header alone.
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(2**28))

from edge.core.errors import CheckError, InputError
from edge.core.result import Reason, Result, Verdict
from edge.inference.inspector import Inspector

__all__ = ["CheckError", "InputError", "Inspector", "Reason", "Result", "Verdict"]
