"""Each system's example line runs unmodified, with the real runtime and the PLC simulator."""

from itertools import pairwise

import numpy as np
import pytest

from benchmarks.reference_systems import run_line
from edge.io.images import encode_png, list_images
from export.cli.options import SYSTEMS
from tests.support.commands import ROOT
from tests.support.tiny_bundle import create_frame


@pytest.mark.parametrize("system", [name for name in SYSTEMS if name != "distilled"])
def test_example_line_gives_each_part_its_own_verdict(system, tiny_bundle, tmp_path):
    """Every frame differs, since the runtime rejects a repeated frame whatever it shows."""
    is_good = [mark == "+" for mark in "+++-++++--+++"]
    paths = [tmp_path / f"{index}.png" for index in range(len(is_good))]
    for index, path in enumerate(paths):
        level = (200 if is_good[index] else 30) + index
        path.write_bytes(encode_png(np.tile(create_frame(level), (12, 12))))
    verdicts, _ = run_line(system, tiny_bundle, paths, tmp_path)
    if system == "yolov8-vsc":
        # A strip's block 0 has an unseen edge, and each tile overlaps the preceding block.
        is_good = [False, *map(all, pairwise([*is_good[1:], True]))]
    assert verdicts == ["pass" if good else "reject" for good in is_good]


def test_pellet_line_rejects_blocks_with_spotted_pellets(cli, parts, tmp_path):
    bundle, blocks = tmp_path / "built", []
    cli("build -o built", ROOT / "examples" / "pellets.onnx", "--data", parts / "pellets")
    for fraction in (0, 1):
        belt = "pellets --train 0 --val 0 --blocks 5 --size 1024x256"
        cli(f"simulate {belt} --defect-share {fraction} -o {fraction}")
        blocks += list_images(tmp_path / str(fraction))
    verdicts, _ = run_line("distilled", bundle, blocks, tmp_path)
    # Block 0 has no predecessor, so a pellet across its first row would not be seen.
    assert verdicts == ["reject"] + ["pass"] * 4 + ["reject"] * 5
