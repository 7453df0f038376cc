"""The JSON and the files of the commands that need no running station."""

import json
from pathlib import Path

import pytest

from tests.compatibility.conftest import (
    FRAME_VERDICTS,
    assert_contains,
    assert_json_keys,
    read_json,
    run_command,
    run_edge,
    run_toolchain,
)

pytestmark = pytest.mark.usefixtures("workspace")


def list_directory(path):
    return {child.name for child in Path(path).iterdir()}


def test_bad_input_exits_2_with_json_log_message():
    arguments = ("inspect", "absent", "frames", "--log-format", "json")
    process = run_command("flawgate-edge", *arguments, exit_codes=(2,))
    assert process.stdout == ""
    assert_json_keys("log message", json.loads(process.stderr))


def test_inspect_prints_released_json_and_saves_drawings():
    output = run_edge("inspect", "bundle-1", "frames", "--backend", "onnxruntime", "--save", "out")
    assert_json_keys("inspect", output)
    expected = read_json("expected/bundle-1-fp32.json")
    del expected["results"][4]["detail"]  # prose
    assert_contains(output, expected, tolerance=0.011)
    assert list_directory("out") == {f"{name}.inspected.png" for name in list_directory("frames")}


def test_inspect_text_lines_start_with_verdict_and_path():
    arguments = ("inspect", "bundle-2", "frames", "--backend", "onnxruntime")
    lines = run_command("flawgate-edge", *arguments).stdout.splitlines()
    paths = sorted(map(str, Path("frames").iterdir()))
    expected = list(zip(FRAME_VERDICTS, paths, strict=True))
    assert [tuple(line.split()[:2]) for line in lines[: len(paths)]] == expected


def test_export_json_keeps_keys():
    assert_json_keys("export", run_toolchain("export", "detector.onnx", "-o", "exported.onnx"))
    assert Path("exported.onnx").is_file()


def test_build_against_stored_bundle_keeps_json_keys_and_file_names():
    import onnx

    options = ("--unproven-trades", "--batch", 2, "--against", "bundle-1")
    report = run_toolchain("build", "detector.onnx", "--data", "boxes", "-o", "new", *options)
    assert_json_keys("build", report)
    assert read_json("new/report.json") == report
    assert [trade["rewrite"] for trade in report["trades"] if trade["changed"]] == ["background"]
    manifest, released = read_json("new/manifest.json"), read_json("bundle-2/manifest.json")
    assert_json_keys("manifest.json", manifest)
    for key in ("classes", "preprocess", "head", "batch_sizes", "accuracy"):
        assert_contains(manifest[key], released[key], 1e-6, key)
    assert list_directory("new") >= list_directory("bundle-2")
    assert list_directory("new/graphs") >= list_directory("bundle-2/graphs")
    graph = onnx.load("new/graphs/fp32.scores.b1.onnx").graph
    assert [tensor.name for tensor in graph.input] == ["images"]
    assert "logits" in [tensor.name for tensor in graph.output]


def test_diff_of_stored_bundle_keeps_json_keys():
    assert_json_keys("diff", run_toolchain("diff", "bundle-2", "--data", "boxes"))


def test_bench_predictions_are_accepted_by_diff():
    options = ("--backend", "onnxruntime", "--seconds", 0.01, "--predictions", "board.json")
    assert_json_keys("bench", run_edge("bench", "bundle-1", "boxes/images/val", *options))
    output = run_toolchain("diff", "bundle-1", "--data", "boxes", "--results", "board.json")
    assert output["comparison"]["failures"] == []


def test_engine_json_keeps_keys():
    output = run_edge("engine", "bundle-classifier")
    if output["compile_check_only"]:
        assert_json_keys("engine without GPU", output)
    else:
        assert {"target", "variant", "why", "trials", "engines"} <= set(output)


def test_doctor_json_keeps_keys():
    output = run_edge("doctor", "line.toml", exit_codes=(0, 1))
    assert_json_keys("doctor", output)
    assert {finding["status"] for finding in output["findings"]} <= {"ok", "warning", "fault"}


def test_simulated_tablets_keep_layout_and_class_order():
    import yaml

    options = ("--train", 1, "--val", 1, "--test", 1, "--size", "128x128")
    assert_json_keys("simulate", run_toolchain("simulate", *options))
    assert yaml.safe_load(Path("tablets/data.yaml").read_text()) == {
        **{split: f"images/{split}" for split in ("train", "val", "test")},
        "names": ["chipped_edge", "crack", "spot", "pitted_surface", "colour_shift"],
    }
    assert list_directory("tablets/images/val") == {"000000.png"}
    assert list_directory("tablets/labels/val") == {"000000.txt"}


def test_simulated_cigarettes_keep_class_names():
    run_toolchain("simulate", "cigarettes", "--train", 12, "--val", 0, "--size", "384x128")
    assert list_directory("cigarettes/train") == {
        "filter_spot",
        "misaligned_wrap",
        "normal",
        "rod_puncture",
        "rod_spot",
        "wrinkle",
    }


def test_simulated_pellets_keep_class_names_and_block_labels():
    run_toolchain(
        "simulate", "pellets", "--train", 4, "--val", 0, "--blocks", 1, "--size", "512x256"
    )
    assert list_directory("pellets/train") == {"good", "spotted"}
    assert list_directory("pellets/blocks") == {"000000.png"}
    assert_json_keys("blocks.json", read_json("pellets/blocks.json"))
