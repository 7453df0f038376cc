"""Runs the installed commands in subprocesses."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# JetPack 6's Python runs only `edge`, so `make test-jetpack-6` names the host's toolchain.
HOST_BIN = Path(os.environ.get("FLAWGATE_HOST_BIN", BIN))
DEMO_MODEL = ROOT / "examples" / "tablets.onnx"


def run_command(*command, status=0, **options):
    """Run `command`, assert that it exits with `status`, and return the completed process."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == status, process.stdout + process.stderr
    return process


def run_flawgate(*arguments, **options):
    return run_command(HOST_BIN / "flawgate", *arguments, **options)


def run_flawgate_edge(*arguments, **options):
    return run_command(BIN / "flawgate-edge", *arguments, **options)


def require_programs(*programs):
    """Return a mark that skips the test unless all `programs` are on PATH."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def find_environment(name):
    """Return the `bin` directory of another interpreter's environment, which `.ci/run` creates."""
    if not (ROOT / "build" / name / ".ready").exists():
        pytest.skip(f"needs `make build/{name}/.ready`")
    return ROOT / "build" / name / "bin"
