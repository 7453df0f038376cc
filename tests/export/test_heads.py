"""Tests each head family end to end against an independent implementation of its preprocessing."""

import shutil

import cv2
import numpy as np
import onnx
import pytest

from calib.datasets import load_dataset
from edge import InputError, Inspector, Verdict
from edge.backends.onnxruntime import OnnxRuntimeNetwork
from edge.backends.tensorrt.compile_check import check_graphs_compile
from edge.core.class_rule import ClassRule
from edge.inference.model_runner import ModelRunner
from edge.rules.thresholds import VerdictPolicy
from export.model.prepare_model import Target, prepare_model
from export.model.source import MetadataOverrides
from export.pipeline.bundle_builder import BundleBuilder
from export.quantization.int8_plan import plan_int8
from export.quantization.search import MixedPrecisionSearch
from export.rewrites.apply import apply_rewrites
from export.targets.serialization import serialize_variant
from tests.support.commands import DEMO_MODEL, run_flawgate
from tests.support.graphs import GraphBuilder, compute_outputs

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
FRAME = np.random.default_rng(0).integers(0, 256, (40, 64, 3), np.uint8)


def create_float_runner(model, overrides=MetadataOverrides(), target=Target()):  # noqa: B008
    prepared = prepare_model(model, overrides, target)
    stages = serialize_variant(prepared.graph, "fp32", plan_int8(prepared.graph), [])
    return ModelRunner(OnnxRuntimeNetwork(stages), prepared.preprocess, prepared.head)


def build_yolox(decoded, class_count):
    b = GraphBuilder([1, 3, 64, 64], opset=11)
    x = b.Tanh(b.Conv("x", b.create_weights(8, 3, 4, 4) / 300, strides=[4, 4]))
    levels, grids = [], []
    for stride in (8, 16):
        x = b.Relu(b.add_conv(x, 8, 8, stride=2))
        box, objectness, logits = (b.add_conv(x, 8, width, size=1) for width in (4, 1, class_count))
        level = b.Concat(box, b.Sigmoid(objectness), b.Sigmoid(logits), axis=1)
        levels.append(b.Reshape(level, [1, 5 + class_count, -1]))
        grids += [(column, row, stride) for row, column in np.ndindex(64 // stride, 64 // stride)]
    y, grid = b.Transpose(b.Concat(*levels, axis=2), perm=[0, 2, 1]), np.array([grids], float)
    if decoded:
        center, size, rest = (b.Slice(y, [i], [j], [2]) for i, j in ((0, 2), (2, 4), (4, 99)))
        pixels = [b.Mul(t, grid[..., 2:]) for t in (b.Add(center, grid[..., :2]), b.Exp(size))]
        y = b.Concat(*pixels, rest, axis=2)
    return b.build_model(y, names=list("abcd")[:class_count])


@pytest.mark.parametrize("class_count", [1, 4])
@pytest.mark.parametrize("decoded", [False, True])
def test_yolox_input_is_unscaled_bgr_aligned_top_left(decoded, class_count):
    padded = np.full((64, 64, 3), 114, np.float32)
    padded[:40] = FRAME
    rows = compute_outputs(build_yolox(True, class_count), padded.transpose(2, 0, 1)[None])[0][0]
    scores = rows[:, 4:5] * rows[:, 5:]
    center, size = np.split(rows[scores.max(axis=1).argmax(), :4], 2)
    runner = create_float_runner(build_yolox(decoded, class_count))
    (output,) = runner.run([FRAME])
    assert output.top_scores == pytest.approx(scores.max(axis=0), abs=1e-5)
    expected = np.concatenate([center - size / 2, center + size / 2]).clip(0, [64, 40] * 2)
    best = output.list_detections(np.zeros(class_count, np.float32)).boxes_xyxy[0]
    assert best == pytest.approx(expected, abs=1e-2)


def test_golden_images_omit_degenerate_box(tablets):
    model = build_yolox(decoded=False, class_count=1)
    for bias in (t for t in model.graph.initializer if list(t.dims) == [4]):
        bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([3, 0, 0, -9]), bias.name))
    prepared = prepare_model(model, MetadataOverrides(), Target())
    policy = VerdictPolicy([ClassRule("a", review_from=0.01, reject_from=0.02)], exclusive=False)
    samples = load_dataset(tablets).train[:4]
    search = MixedPrecisionSearch(prepared, policy, serialize=serialize_variant)
    builder = BundleBuilder(prepared, search.find_config(samples, []), [1])
    builder.add_golden(samples, policy)
    assert any(golden.verdict not in (None, "pass") for golden in builder.golden)
    assert not any(golden.box_xyxy for golden in builder.golden)


def build_classifier(softmax=False, size=3, dtype=np.float32, **metadata):
    b = GraphBuilder([1, 3, 40, 64], dtype=dtype)
    x = b.Relu(b.add_conv(b.Relu(b.add_conv("x", 3, 8, size)), 8, 8))
    logits = b.Gemm(b.Flatten(b.GlobalAveragePool(x)), b.create_weights(8, 3))
    return b.build_model(b.Softmax(logits) if softmax else logits, **metadata)


@pytest.mark.parametrize("mono", [False, True])
@pytest.mark.parametrize(("softmax", "size", "dtype"), [(0, 1, "f4"), (1, 3, "f4"), (0, 3, "f2")])
def test_classifier_input_is_normalized_by_mean_and_std(softmax, size, dtype, mono):
    frame = FRAME[..., :1].repeat(3, axis=2) if mono else FRAME
    x = ((frame[..., ::-1] / 255 - MEAN) / STD).transpose(2, 0, 1)[None].astype(dtype)
    model = build_classifier(
        softmax, size, dtype, names=["ok", "b", "c"], good=["ok"], mean=MEAN, std=STD
    )
    runner = create_float_runner(model, target=Target(mono=mono))
    (output,) = runner.run([frame])
    expected = compute_outputs(build_classifier(True, size, dtype), x)[0][0]
    assert output.top_scores == pytest.approx(expected, abs=1e-5 if dtype == "f4" else 3e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (MetadataOverrides(), "give --classes"),
        (MetadataOverrides(classes="ab"), "has 3 classes, but 2 are named"),
        (MetadataOverrides(classes="abc"), "give --good"),
        (MetadataOverrides(classes="abc", good="z"), "--good z"),
        (MetadataOverrides(classes="abc", good="a", ignore="a"), "--ignore a"),
        (MetadataOverrides(classes="abc", good="a", ignore="bc"), "no class is left"),
        (MetadataOverrides(classes="abc", good="a"), "give --mean and --std"),
        (MetadataOverrides(classes="abc", good="a", mean=[0], std=[0]), "give --mean and --std"),
    ],
)
def test_prepare_model_missing_metadata_names_flag(overrides, message):
    with pytest.raises(InputError, match=message):
        prepare_model(build_classifier(), overrides, Target())


def test_unknown_head_is_rewritten_but_not_prepared():
    b = GraphBuilder([1, 3, 32, 32])
    model = b.build_model(b.Sigmoid(b.add_batch_norm(b.add_conv("x", 3, 2), 2)))
    assert apply_rewrites(model).outcomes[0].changed
    with pytest.raises(InputError, match="supports: YOLOv8/11"):
        prepare_model(model, MetadataOverrides(), Target())


def test_yolo_with_altered_postprocessing_is_rejected():
    model = onnx.load(DEMO_MODEL)
    [node for node in model.graph.node if node.op_type == "Sub"][-1].op_type = "Add"
    with pytest.raises(InputError, match="not one that build supports"):
        prepare_model(model, MetadataOverrides(), Target())


def test_mono_target_keeps_scores_of_gray_frames(frames):
    gray = cv2.cvtColor(frames[1], cv2.COLOR_BGR2GRAY)
    color, mono = (
        create_float_runner(onnx.load(DEMO_MODEL), target=Target(mono=m)) for m in (0, 1)
    )
    assert mono.network.images.shape == (1, 256, 256, 1)
    expected = color.run([gray])[0].top_scores
    assert mono.run([gray])[0].top_scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("camera", "size"), [((1280, 1024), (256, 224)), ((142, 1200), (32, 256))])
def test_camera_target_matches_export_at_same_size(torch, tmp_path, camera, size):
    from zoo.models.yolo11_dynamic import build_model

    torch.manual_seed(0)
    model = build_model(class_count=2, width=0.125)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    for norm in model.modules():
        norm.momentum = None
    model.train()(torch.rand(4, 3, 128, 128))
    results = []
    frame = cv2.resize(FRAME, camera)
    for (width, height), target in ((size, Target()), ((256, 256), Target(camera))):
        path = tmp_path / f"{width}x{height}.onnx"
        torch.onnx.export(model.eval(), (torch.rand(1, 3, height, width),), path, dynamo=False)
        runner = create_float_runner(onnx.load(path), MetadataOverrides(classes="ab"), target)
        runner.run([frame])
        results.append(runner.network.run_scores())
    assert results[0].std() > 0.1
    np.testing.assert_allclose(results[1], results[0], atol=1e-2)


def test_classifier_built_from_class_directories_gives_verdicts(tmp_path, frames, is_good):
    """The weights are hand-set to classify a tablet as stained if any pixel lacks blue."""
    b = GraphBuilder([1, 3, 64, 64])
    redness = b.Relu(b.Conv("x", np.array([1.0, 0, -1]).reshape(1, 3, 1, 1)))
    peak = b.Flatten(b.GlobalMaxPool(b.Conv(redness, np.ones((1, 1, 3, 3)) / 9)))
    onnx.save(b.build_model(b.Gemm(peak, [[0.0, 150.0]], [0.0, -12.0])), tmp_path / "m.onnx")
    for index, frame in enumerate(f for f, good in zip(frames, is_good, strict=True) if good):
        stained = frame.copy()
        stained[100:140, 100:140, 0] -= 50
        for name, image in (("ok", frame), ("stained", stained)):
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(tmp_path / "data" / name / f"{index}.png"), image)
    flags = ["--classes", "ok", "stained", "--good", "ok", "--mean", 0, "--std", 1]
    run_flawgate("build", "m.onnx", "--data", "data", "-o", "bundle", *flags, cwd=tmp_path)
    shutil.rmtree(tmp_path / "data")
    for backend in ("openvino", "onnxruntime"):
        inspector = Inspector(tmp_path / "bundle", backend)
        assert inspector.inspect(frame).verdict is Verdict.PASS
        assert inspector.inspect(stained).detail.startswith("stained")
    assert len(check_graphs_compile(inspector.bundle)[1]) == 4
