"""Each invalid input exits 2 with a one-line message that names it, and writes no file."""

import json
import shutil

import onnx
import pytest

from edge import InputError
from edge.bundle.directory import Bundle
from tests.support.commands import DEMO_MODEL, ROOT, run_flawgate, run_flawgate_edge

LINE = (ROOT / "examples" / "line.toml").read_text()
BUILD = ("build", DEMO_MODEL, "--data", "data", "-o")  # on the `data` fixture


@pytest.fixture
def expect_error(tmp_path):
    def assert_error(command, *arguments, message):
        before = set(tmp_path.rglob("*"))
        process = command(*arguments, status=2, cwd=tmp_path)
        lines = process.stderr.splitlines()
        assert len(lines) == 1 and message in lines[0], process.stderr
        assert not process.stdout and set(tmp_path.rglob("*")) == before

    return assert_error


@pytest.fixture
def data(tablets, tmp_path):
    return shutil.copytree(tablets, tmp_path / "data")


def test_cli_with_missing_file_exits_2(expect_error, bundle, tablets):
    build = ("build", DEMO_MODEL, "--data", "nowhere", "-o", "a/b")
    expect_error(run_flawgate, "export", "no.onnx", "-o", "a/b.onnx", message="no.onnx")
    expect_error(run_flawgate, *build, message="nowhere")
    expect_error(run_flawgate_edge, "inspect", "nothing", tablets, message="nothing")
    expect_error(run_flawgate_edge, "inspect", bundle, "no.png", message="no.png")
    expect_error(run_flawgate_edge, "run", "no.toml", message="no.toml")


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.9999])
def test_cli_with_truncated_model_exits_2(expect_error, tablets, tmp_path, fraction):
    content = DEMO_MODEL.read_bytes()
    (tmp_path / "cut.onnx").write_bytes(content[: int(len(content) * fraction)])
    expect_error(run_flawgate, "export", "cut.onnx", "-o", "out.onnx", message="cut.onnx")
    expect_error(
        run_flawgate, "build", "cut.onnx", "--data", tablets, "-o", "out", message="cut.onnx"
    )


def test_export_with_missing_external_weights_exits_2(expect_error, tmp_path):
    onnx.save(onnx.load(DEMO_MODEL), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    (tmp_path / "w").unlink()
    expect_error(run_flawgate, "export", "m.onnx", "-o", "out.onnx", message="m.onnx")


@pytest.mark.parametrize(("split", "byte_count"), [("train", 0), ("train", 60000), ("val", 20)])
def test_cli_with_unreadable_image_exits_2(expect_error, data, bundle, split, byte_count):
    image = data / "images" / split / "000008.png"
    image.write_bytes(image.read_bytes()[:byte_count])
    expect_error(run_flawgate, "build", DEMO_MODEL, "--data", data, "-o", "out", message=str(image))
    expect_error(
        run_flawgate_edge, "inspect", bundle, image.parent, "--save", "out", message=str(image)
    )


@pytest.mark.parametrize("size_wh", [(16385, 16384), (60000, 60000)])
def test_image_above_pixel_limit_is_refused_from_its_header(
    expect_error, data, tiny_bundle, size_wh
):
    image = data / "images" / "train" / "000008.png"
    image.write_bytes(b"P5 %d %d 255\n" % size_wh)
    message = f"{image}: exceeds the limit of 268435456 pixels"
    expect_error(run_flawgate_edge, "inspect", tiny_bundle, image, message=message)
    expect_error(run_flawgate, "build", DEMO_MODEL, "--data", data, "-o", "out", message=message)


def test_build_with_wrong_class_count_exits_2(expect_error, data):
    (data / "data.yaml").write_text((data / "data.yaml").read_text() + "- sixth\n")
    expect_error(run_flawgate, *BUILD, "out", message="has 6 classes")


def test_build_without_labeled_defects_exits_2(expect_error, data):
    shutil.rmtree(data / "labels")
    expect_error(run_flawgate, *BUILD, "out", message="labeled defect")


def test_cli_output_never_overwrites_user_files(expect_error, data, bundle_copy, tmp_path):
    (bundle_copy / "notes.txt").write_text("mine")
    for target in (data, bundle_copy, data / "data.yaml"):
        expect_error(run_flawgate, *BUILD, target, message="would be lost")
    expect_error(run_flawgate, "simulate", "-o", data, message="exists already")
    shutil.copy(DEMO_MODEL, tmp_path / "m.onnx")
    expect_error(run_flawgate, "export", "m.onnx", "-o", "./m.onnx", message="is the input")


def test_inspect_with_missing_bundle_file_exits_2(expect_error, bundle_copy, tablets):
    (bundle_copy / "golden" / "00.png").unlink()
    expect_error(run_flawgate_edge, "inspect", bundle_copy, tablets, message="00.png: is missing")


def test_bundle_open_detects_corruption_in_every_file(bundle_copy):
    for path in [path for path in bundle_copy.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        middle = len(content) // 2
        for damaged in (
            content[:middle],
            content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :],
        ):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match="damaged"):
                Bundle.open(bundle_copy)
        path.write_bytes(content)


def test_bundle_open_with_newer_format_suggests_upgrade(bundle_copy):
    (bundle_copy / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="upgrade flawgate"):
        Bundle.open(bundle_copy)


@pytest.mark.parametrize(
    ("original", "typo", "message"),
    [
        ("baud =", "buad =", "did you mean `baud`?"),
        ("[plc]", "[pcl]", "did you mean `plc`?"),
        ("115200", '"fast"', "plc.baud"),
        ('"none"', '"non"', "choose from 'even', 'odd', 'none'"),
        ('"replay"', "replay", "line 9"),
        ("address = 1", "address = 0", "plc.address"),
        ("address = 1", "deadline_ms = 9", "belongs in another table"),
        ("parts_per_s = 100", "parts_per_s = nan", "parts_per_s"),
        ("[[station]]", "[station]", "station"),
    ],
)
def test_run_with_typo_in_line_toml_exits_2(expect_error, tmp_path, original, typo, message):
    (tmp_path / "line.toml").write_text(LINE.replace(original, typo))
    expect_error(run_flawgate_edge, "run", "line.toml", message=message)


def test_run_with_missing_serial_port_exits_2(expect_error, bundle_copy, tablets, tmp_path):
    (tmp_path / "line.toml").write_text(LINE.replace('"tablets', f'"{tablets}'))
    expect_error(
        run_flawgate_edge, "run", "line.toml", message="plc-port: cannot open the serial port"
    )
