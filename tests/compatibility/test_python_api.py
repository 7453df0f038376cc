"""The Python API of docs/inspect.md, on the bundles that the releases wrote."""

import inspect
from pathlib import Path

import cv2
import numpy as np
import pytest

import edge
from tests.compatibility.conftest import FRAME_VERDICTS, assert_contains, read_json

pytestmark = pytest.mark.usefixtures("workspace")

ARRAY_FIELDS = ("class_scores", "boxes_xyxy", "scores", "class_ids")
STORED_BUNDLES = ("bundle-1", "bundle-2", "bundle-classifier")


def read_frames():
    return [cv2.imread(str(path)) for path in sorted(Path("frames").iterdir())]


def test_package_exports_documented_names():
    names = {"CheckError", "InputError", "Inspector", "Reason", "Result", "Verdict"}
    assert names <= set(edge.__all__) & set(dir(edge))
    assert issubclass(edge.InputError, ValueError)
    assert issubclass(edge.CheckError, RuntimeError)


@pytest.mark.parametrize(
    ("enumeration", "values"),
    [
        (edge.Verdict, "pass review reject"),
        (
            edge.Reason,
            "good defect appearance not_finite late no_frame incomplete repeated unconfirmed "
            "unsynchronised unrecorded",
        ),
    ],
)
def test_enumeration_members_equal_their_strings(enumeration, values):
    for value in values.split():
        member = enumeration[value.upper()]
        assert member == member.value == str(member) == f"{member}" == value


def test_inspector_signatures_keep_parameter_names_order_and_defaults():
    positional = ["bundle", "backend", "precision", "min_score"]
    signature = inspect.signature(edge.Inspector)
    assert list(signature.bind(*positional).arguments) == positional
    signature.bind(**dict.fromkeys([*positional, "threads"]))
    assert [signature.parameters[name].default for name in [*positional[1:], "threads"]] == [
        None
    ] * 4
    inspect.signature(edge.Inspector.inspect).bind(None, image=None)
    inspect.signature(edge.Inspector.inspect_batch).bind(None, images=None)


def test_inspector_attributes_describe_running_model():
    with edge.Inspector(Path("bundle-2"), "onnxruntime", "int8", threads=1) as inspector:
        assert (inspector.backend, inspector.precision) == ("onnxruntime", "int8")
        assert inspector.variant == "int8-fp32"
        assert inspector.class_names == ["red_stain", "blue_stain"]
        assert [(c.name, c.role, c.review_from, c.reject_from) for c in inspector.classes] == [
            ("red_stain", "defect", 0.5, 0.8),
            ("blue_stain", "defect", 0.5, 0.8),
        ]


def test_result_fields_keep_types_and_shapes():
    with edge.Inspector("bundle-1", "onnxruntime", threads=1) as inspector:
        result = inspector.inspect(read_frames()[1])
    assert isinstance(result, edge.Result)
    assert (result.verdict, result.reason) == (edge.Verdict.REJECT, edge.Reason.DEFECT)
    assert result.detail == "red_stain 1.00"
    assert [
        (getattr(result, name).dtype, getattr(result, name).shape) for name in ARRAY_FIELDS
    ] == [
        (np.float32, (2,)),
        (np.float32, (1, 4)),
        (np.float32, (1,)),
        (np.int64, (1,)),
    ]
    assert result.look.brightness == pytest.approx(63, abs=3)


def test_min_score_lists_weaker_detections_with_same_verdict():
    with edge.Inspector("bundle-1", "onnxruntime", min_score=0.001, threads=1) as inspector:
        result = inspector.inspect(read_frames()[0])
    assert result.verdict == "pass"
    assert len(result.scores) > 0


def test_bgra_and_16_bit_images_give_same_verdicts():
    frames = read_frames()
    with edge.Inspector("bundle-1", "onnxruntime", threads=1) as inspector:
        for images in (
            [cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA) for frame in frames],
            [frame.astype(np.uint16) * 257 for frame in frames],
        ):
            assert [result.verdict for result in inspector.inspect_batch(images)] == FRAME_VERDICTS


def test_missing_bundle_raises_input_error():
    with pytest.raises(edge.InputError, match="absent"):
        edge.Inspector("absent")


@pytest.mark.parametrize("bundle_name", STORED_BUNDLES)
@pytest.mark.parametrize(
    ("backend", "precision", "score_tolerance"),
    # INT8 rounding depends on the CPU's instructions, and so does the default precision.
    [("onnxruntime", "fp32", 1e-4), ("onnxruntime", "int8", 0.03), ("openvino", None, 0.03)],
)
def test_stored_bundle_gives_released_results(bundle_name, backend, precision, score_tolerance):
    with edge.Inspector(bundle_name, backend, precision, threads=1) as inspector:
        expected = read_json(f"expected/{bundle_name}-{inspector.precision}.json")["results"]
        results = inspector.inspect_batch(read_frames())
    assert [result.verdict for result in results] == FRAME_VERDICTS
    for result, released in zip(results, expected, strict=True):
        assert result.reason == released["reason"]
        for name in ARRAY_FIELDS:
            tolerance = 0.5 if name == "boxes_xyxy" else score_tolerance
            assert_contains(getattr(result, name).tolist(), released[name], tolerance, name)


def test_stored_crop_region_rejects_object_in_margin():
    manifest = read_json("bundle-2/manifest.json")
    assert manifest["format_version"] == 2
    assert manifest["preprocess"]["region"]["edges"][0] == 0.25
    frame = read_frames()[0]
    frame[40:56, 8:24] = 160
    with edge.Inspector("bundle-2", "onnxruntime", threads=1) as inspector:
        result = inspector.inspect(frame)
    assert (result.verdict, result.reason) == ("reject", "appearance")
