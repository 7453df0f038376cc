import os
import sys

import pytest

from edge.io.images import encode_png
from tests.support.commands import ROOT, run_command
from tests.support.tiny_bundle import create_frame

LINE = """
[[station]]
bundle = "store"
{settings}

[station.camera]
kind = "replay"
path = "images"
parts_per_s = 50
loop = true

[plc]
port = "plc-port"
parity = "none"
"""


@pytest.fixture
def write_line(tmp_path):
    """A line that replays frames of level 120, with a store that has had no update yet."""

    def write(settings="", tables=""):
        (tmp_path / "images").mkdir(exist_ok=True)
        for level in (120, 121):
            (tmp_path / "images" / f"{level}.png").write_bytes(encode_png(create_frame(level)))
        (tmp_path / "line.toml").write_text(LINE.format(settings=settings) + tables)
        return tmp_path / "line.toml"

    return write


@pytest.fixture
def pack(tmp_path):
    """Runs what `make archive` runs, with a fake Docker in `tmp_path / "bin"`."""
    docker = tmp_path / "bin" / "docker"
    docker.parent.mkdir()
    docker.write_text(
        "#!/usr/bin/env python3\n" + (ROOT / "tests/support/fake_docker.py").read_text()
    )
    docker.chmod(0o755)

    def run(line, image="flawgate", **options):
        command = (sys.executable, ROOT / "deploy/archive.py", "pack", line, "--docker", docker)
        environment = {**os.environ, "CALLS": str(tmp_path / "calls")}
        output = ("--output", tmp_path / "stick/line.tar")
        return run_command(*command, "--image", image, *output, env=environment, **options)

    return run
