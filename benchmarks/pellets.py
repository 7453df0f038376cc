"""Measures simulated pellet blocks per second on one core, against an 8k camera at 45 kHz."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
from line import build_bundle
from tabulate import tabulate

from calib.synthetic import pellets
from edge import Inspector
from edge.cameras.protocol import Frame
from edge.linescan.config import PelletsConfig
from edge.linescan.pellets import PelletScanner

CAMERA_LINES_PER_S = 45_000
BLOCK_COUNT = 12
DEFECT_RATE = 0.02


def measure_throughput(inspector: Inspector, density: float, duration_s: float) -> dict[str, Any]:
    """Time segmentation, cropping, classification and measurement on blocks in memory.

    `density` is in placement attempts per megapixel.
    """
    belt = pellets.generate_belt_blocks(BLOCK_COUNT, pellets.BLOCK_WH, DEFECT_RATE, 11, density)
    blocks, truth = zip(*belt, strict=True)
    config = PelletsConfig(mm_per_px=0.05, background=pellets.BELT_LEVEL)
    scanner = PelletScanner("belt", config, inspector.bundle.manifest)
    count, pellet_count, start = 0, 0, time.perf_counter()
    while count % BLOCK_COUNT or time.perf_counter() - start < duration_s:
        frame = Frame(count + 1, 0, blocks[count % BLOCK_COUNT])
        pellet_count += sum(
            len(result.findings) for _, result in scanner.scan(frame, inspector.inspect_regions)
        )
        count += 1
    blocks_per_s = count / (time.perf_counter() - start)
    return {
        "pellets_per_block": sum(map(len, truth)) / BLOCK_COUNT,
        "found_per_block": pellet_count / (count - 1),  # results lag by one block
        "blocks_per_s": blocks_per_s,
        "share_of_camera": blocks_per_s * pellets.BLOCK_WH[1] / CAMERA_LINES_PER_S,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="duration for each density")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as directory:
        inspector = Inspector(build_bundle(Path(directory)), threads=1)
        rows = [
            measure_throughput(inspector, density, arguments.seconds) for density in (3, 12, 60)
        ]
    print(json.dumps(rows) if arguments.json else tabulate(rows, "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
