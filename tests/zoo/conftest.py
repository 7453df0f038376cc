import json
import os

import pytest

from calib.synthetic.dataset import SimulationOptions, write_dataset
from export.cli import main

if not os.environ.get("CI"):
    pytest.importorskip("torch", reason="needs the train extra")


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """A directory with one small simulated dataset per part type."""
    directory = tmp_path_factory.mktemp("parts")
    write_dataset(directory / "tablets", SimulationOptions({"train": 24, "val": 10}, (128, 128)))
    write_dataset(
        directory / "cigarettes",
        SimulationOptions({"train": 24, "val": 8}, (512, 128)),
        "cigarettes",
    )
    pellets = SimulationOptions({"train": 192, "val": 40}, defect_share=0.5)
    write_dataset(directory / "pellets", pellets, "pellets")
    return directory


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `flawgate` in this process, which has torch loaded. Returns its JSON or its stderr."""
    monkeypatch.chdir(tmp_path)

    def run_cli(command, *paths, status=0):
        exit_status = main([*command.split(), *map(str, paths), "--json"])
        output, errors = capsys.readouterr()
        assert exit_status == status, errors
        return errors if status else json.loads(output)

    return run_cli
