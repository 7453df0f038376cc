"""Behavior that `flawgate` and `flawgate-edge` share."""

from importlib.metadata import version

import pytest

from tests.support.commands import run_flawgate, run_flawgate_edge


@pytest.mark.parametrize("command", [run_flawgate, run_flawgate_edge])
def test_version_flag_needs_no_subcommand(command):
    assert command("--version").stdout == f"{version('flawgate')}\n"
