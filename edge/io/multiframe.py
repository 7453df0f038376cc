"""Detects the further frames of an image file that OpenCV's decoders do not report."""

import re
import struct

import cv2
import numpy as np

_JPEG_START = b"\xff\xd8\xff"
_JPEG_HEADER_SEGMENT = re.compile(rb"\xff+[^\xda\xff](..)", re.DOTALL)  # 0xDA starts the scan
_MAX_APPENDED_JPEGS = 8
_PNM_HEADER = re.compile(rb"P[56]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s")
# By signature: the first offset's position, the formats of offsets and counts, and the entry size.
_TIFF_LAYOUTS = {
    b"II*\0": (4, "<I", "<H", 12),
    b"MM\0*": (4, ">I", ">H", 12),
    b"II+\0": (8, "<Q", "<Q", 20),
    b"MM\0+": (8, ">Q", ">Q", 20),
}


def has_undecoded_frames(content: bytes, shape: tuple[int, ...]) -> bool:
    """Return whether `content` has more frames than the one of `shape` that OpenCV decoded."""
    if content.startswith(_JPEG_START):
        return _has_appended_jpeg(content, shape[0] * shape[1])
    if content.startswith(b"\x89PNG"):  # an animation, whose fallback image is not its first frame
        return b"\0\0\0\x08acTL" in content[: content.find(b"IDAT")]
    if content.startswith((b"P5", b"P6")):
        return _PNM_HEADER.search(content, int(np.prod(shape))) is not None
    return content[:4] in _TIFF_LAYOUTS and _has_next_tiff_page(content)


def _has_next_tiff_page(content: bytes) -> bool:
    """Also true if the file was truncated before that page."""
    position, offset_format, count_format, entry_size = _TIFF_LAYOUTS[content[:4]]
    (directory,) = struct.unpack_from(offset_format, content, position)
    (entry_count,) = struct.unpack_from(count_format, content, directory)
    end = directory + struct.calcsize(count_format) + entry_count * entry_size
    return any(content[end : end + struct.calcsize(offset_format)])


def _has_appended_jpeg(content: bytes, pixel_count: int) -> bool:
    """As in MPO and MJPEG. A preview or gain map, at under half the pixels, is not a frame."""
    position = 2
    # Skip the header's segments, which may contain a thumbnail.
    while segment := _JPEG_HEADER_SEGMENT.match(content, position):
        position = segment.start(1) + int.from_bytes(segment[1], "big")
    for _ in range(_MAX_APPENDED_JPEGS):
        if (position := content.find(_JPEG_START, position + 1)) < 0:
            return False
        encoded = np.frombuffer(content, np.uint8, offset=position)
        image = cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)
        if image is not None and 2 * image.size >= pixel_count:
            return True
    return False
