"""Times both commands, and the loading of each dataset layout, on small and large inputs.

Each row is a new process. BUNDLE inspects simulated tablets of 1280x1024; the small images are
50x50 pellets, for a tiny classifier, so that the overhead around the network dominates.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from line import COMMANDS, build_bundle
from tabulate import tabulate

from edge.io.images import encode_png, list_images, read_image

LAYOUTS = ("yolo", "coco", "voc", "folders", "masks")
LOAD_SCRIPT = "import sys, pathlib, calib.datasets as d; d.load_dataset(pathlib.Path(sys.argv[1]))"
VOC_XML = (
    "<annotation><size><width>50</width><height>50</height></size><object><name>spot</name><bndbox>"
    "<xmin>5</xmin><ymin>5</ymin><xmax>15</xmax><ymax>15</ymax></bndbox></object></annotation>"
)


def generate_dataset_files(count: int, jpegs: list[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield (path, content) for each layout. COCO and VOC repeat file names across directories."""
    mask = np.zeros((1024, 1024), np.uint8)
    mask[100:300, 100:300] = 255
    mask_png = encode_png(mask)
    for index in range(count):
        image = jpegs[index % len(jpegs)] + b"%d" % index
        class_name = "good" if index % 10 else "spot"
        for directory in ("yolo/images", f"folders/{class_name}", f"masks/test/{class_name}"):
            yield f"{directory}/{index}.jpg", image
        for layout in ("coco", "voc"):
            yield f"{layout}/{index}/top.jpg", image
        yield f"yolo/labels/{index}.txt", b"0 0.2 0.2 0.2 0.2"
        yield f"voc/{index}/top.xml", VOC_XML.encode()
        if class_name == "spot":
            yield f"masks/ground_truth/spot/{index}_mask.png", mask_png
    size, box = {"width": 50, "height": 50}, {"category_id": 0, "bbox": [5, 5, 10, 10]}
    coco = {
        "images": [{"id": i, "file_name": f"{i}/top.jpg", **size} for i in range(count)],
        "categories": [{"id": 0, "name": "spot"}],
        "annotations": [{"image_id": index, **box} for index in range(count)],
    }
    yield "coco/labels.json", json.dumps(coco).encode()
    yield "yolo/data.yaml", b"train: images\nnames: [spot]"


def generate_calls(bundle: Path, small: int, large: int) -> Iterator[tuple[str, list[object], int]]:
    """Yield each row's name, command and expected exit status, for the given image counts."""
    host, edge = COMMANDS / "flawgate", COMMANDS / "flawgate-edge"
    yield "flawgate --help", [host, "--help"], 0
    yield "flawgate-edge --help", [edge, "--help"], 0
    yield "doctor", [edge, "doctor"], 0
    yield "inspect, wrong path", [edge, "inspect", bundle, "gone"], 2
    yield "build, wrong path", [host, "build", "gone.onnx", "--data", "gone", "-o", "out"], 2
    yield "train, wrong path", [host, "train", "yolox", "--data", "gone", "-o", "out.onnx"], 2
    options = ["-o", "large", "--size", "1280x1024", "--train", large, "--val", 0]
    yield f"simulate {large} large", [host, "simulate", *options], 0
    yield "inspect 1 large", [edge, "inspect", bundle, "large/images/train/000000.png"], 0
    for flags in (["--json"], ["--save", "drawn"]):
        yield f"inspect {large} large, {flags[0]}", [edge, "inspect", bundle, "large", *flags], 0
        yield f"inspect {small} small, {flags[0]}", [edge, "inspect", "bundle", "yolo", *flags], 0
    for layout in LAYOUTS:
        yield f"load {small}, {layout}", [sys.executable, "-c", LOAD_SCRIPT, layout], 0


def measure_call(
    directory: Path, name: str, command: list[object], expected_status: int
) -> dict[str, Any]:
    """Run `command` and return its time and peak memory. Exits on an unexpected status."""
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    argv = list(map(str, command))
    with subprocess.Popen(argv, cwd=directory, stdout=quiet, stderr=quiet) as child:
        _, wait_status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(wait_status) != expected_status:
        sys.exit(f"{name}: did not exit with {expected_status}; try {' '.join(argv)}")
    return {
        "call": name,
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss // 1000,  # includes this script's RSS, inherited at fork
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("--small", type=int, default=10_000, help="number of small JPEG files")
    parser.add_argument("--large", type=int, default=100, help="number of large PNG files")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        build_bundle(directory)
        crops = map(read_image, list_images(directory / "pellets"))
        jpegs = [cv2.imencode(".jpg", crop)[1].tobytes() for crop in crops]
        for name, content in generate_dataset_files(arguments.small, jpegs):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        calls = generate_calls(arguments.bundle.resolve(), arguments.small, arguments.large)
        rows = [measure_call(directory, *call) for call in calls]
    print(json.dumps(rows) if arguments.json else tabulate(rows, "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
