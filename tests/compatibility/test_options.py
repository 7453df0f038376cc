"""Every subcommand, flag and choice of the two commands."""

import re

import pytest

from tests.compatibility.conftest import run_command

BACKEND = "--backend tensorrt openvino onnxruntime"
PRECISION = "--precision int8 fp16 fp32"
# Each command's flags and their choices, besides `--json` and `--log-format`.
OPTIONS = {
    "flawgate export": "--import -o --output --batch --form experts mixed",
    "flawgate build": "--import --data -o --output --camera --mono --no-trades --unproven-trades "
    "--batch --good --ignore --classes --mean --std --stretch --line-images --against --cautious "
    "--min-recall --max-false-reject",
    "flawgate diff": "--data --results",
    "flawgate simulate": "tablets cigarettes pellets -o --output --train --val --test --size "
    "--blocks --glare --defect-share --seed",
    "flawgate train": "yolo11-dynamic yolov8-vsc yolox resnest distilled --data -o --output --good "
    "--ignore --scratch --weights --from --epochs --size --batch --lr --optimizer sgd adam adamw "
    "--augment published light --seed --width --experts --layers --second-size --backbone "
    "--teachers",
    "flawgate-edge inspect": f"{BACKEND} {PRECISION} --min-score --save",
    "flawgate-edge run": "--check --alive",
    "flawgate-edge capture": "-o --output --station --frames --free-run --timeout",
    "flawgate-edge plc-sim": "--parts --rate --recipe --port --timeout",
    "flawgate-edge engine": PRECISION,
    "flawgate-edge bench": f"{BACKEND} {PRECISION} --predictions --seconds",
    "flawgate-edge doctor": "--loopback",
    "flawgate-edge update": "--station --recipe --user --why",
    "flawgate-edge rollback": "--station --recipe --user --why",
    "flawgate-edge bundles": "--station --recipe",
    "flawgate-edge records lots": "",
    "flawgate-edge records report": "",
    "flawgate-edge records export": "-o --output --lot",
    "flawgate-edge records verify": "--head",
    "flawgate-edge review": "--host --port --sign-in",
    "flawgate-edge users add": "--user --why",
    "flawgate-edge users remove": "--user --why",
    "flawgate-edge users list": "",
    "flawgate-edge feedback": "-o --output --lot --station",
    "flawgate-edge replay": "--lot --station",
    "flawgate-edge optics commission": "--station --user --why",
    "flawgate-edge optics check": "--station --user --why",
}


@pytest.mark.parametrize("command", OPTIONS)
def test_help_lists_released_options(command):
    help_text = run_command(*command.split(), "--help").stdout
    # argparse may wrap a line after a hyphen.
    words = re.findall(r"[\w-]+", re.sub(r"(?<=\w-)\n\s+", "", help_text))
    assert set(f"{OPTIONS[command]} --json --log-format text json".split()) - set(words) == set()


@pytest.mark.parametrize("program", ["flawgate", "flawgate-edge"])
def test_version_flag_prints_version_alone(program):
    assert re.fullmatch(r"\d+\.\d+\S*\n", run_command(program, "--version").stdout)
