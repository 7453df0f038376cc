"""Tests the rewrites on third-party architectures, as torch's exporters write them."""

import onnx
import pytest
import tensorrt_rtx

from edge.backends.tensorrt.engine import build_plan
from export.model.prepare_model import Target, prepare_model
from export.model.source import MetadataOverrides
from export.rewrites.apply import apply_rewrites
from tests.support.graphs import assert_equivalent, assert_no_dynamic_conv, count_ops

pytestmark = pytest.mark.filterwarnings("ignore")
both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def randomize_weights(torch, module, shape):
    """Randomize and calibrate BatchNorms, whose defaults let outputs vanish and mask any error."""
    torch.manual_seed(0)
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = None
            norm.weight.data.uniform_(0.2, 0.4)
            norm.bias.data.normal_(0, 0.3)
    with torch.no_grad():
        module.train()(torch.rand(8, *shape[1:]) * torch.rand(8, shape[1], 1, 1))
    return module.eval()


@pytest.fixture
def export_module(torch, tmp_path):
    def export(module, shape, dynamo, **options):
        path = tmp_path / "model.onnx"
        module = randomize_weights(torch, module, shape)
        torch.onnx.export(module, (torch.rand(shape),), path, dynamo=dynamo, **options)
        return onnx.load(path)

    torch.manual_seed(0)
    return export


@both_exporters
@pytest.mark.parametrize("traced", [1, 2])
def test_zoo_dynamic_conv_is_rewritten_exactly(export_module, dynamo, traced):
    from zoo.models.yolo11_dynamic import DynamicConv

    original = export_module(DynamicConv(8, 16), (traced, 8, 12, 12), dynamo)
    rewritten = apply_rewrites(original, batch=5).model
    assert_no_dynamic_conv(rewritten)
    assert_equivalent(original, rewritten, count=10)


def test_unfused_yolo_is_rewritten_exactly(torch, export_module):
    from zoo.models.yolo11_dynamic import build_model

    model = build_model(class_count=3, width=0.125)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    original = export_module(model, (1, 3, 64, 64), dynamo=False, do_constant_folding=False)
    assert count_ops(original)["BatchNormalization"] > 70
    rewritten = apply_rewrites(original).model
    assert_no_dynamic_conv(rewritten)
    assert_equivalent(original, rewritten)


@pytest.mark.parametrize(
    ("name", "dynamo", "traced"),
    [
        ("resnest14d", False, 1),
        ("mobilenetv3_small_050", True, 2),
        ("efficientnet_cc_b0_4e", False, 1),
        ("tf_efficientnet_cc_b0_4e", True, 2),
    ],
)
def test_timm_classifier_is_rewritten_exactly_and_compiles(export_module, name, dynamo, traced):
    import timm

    original = export_module(timm.create_model(name, num_classes=2), (traced, 3, 64, 64), dynamo)
    rewritten = apply_rewrites(original, batch=5).model
    assert_no_dynamic_conv(rewritten)
    assert_equivalent(original, rewritten, count=10)
    assert build_plan(tensorrt_rtx, rewritten.SerializeToString())


@pytest.mark.parametrize(
    ("name", "options", "family"),
    [
        ("yolov8n", {"dynamic": True}, "yolo"),
        ("yolo11n", {"simplify": False, "batch": 2}, "yolo"),
        ("yolo26n", {}, "yolo"),
        ("yolo26n", {"nms": False}, "yolo_end2end"),
    ],
)
def test_ultralytics_detector_compiles_and_matches_family(
    torch, tmp_path, monkeypatch, name, options, family
):
    from ultralytics import YOLO

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yolo = YOLO(f"{name}.yaml")
    randomize_weights(torch, yolo.model, (1, 3, 128, 128))
    original = onnx.load(yolo.export(format="onnx", imgsz=128, **options))
    assert build_plan(tensorrt_rtx, apply_rewrites(original, batch=5).model.SerializeToString())
    prepared = prepare_model(original, MetadataOverrides(), Target(camera_wh=(1000, 400)))
    assert prepared.head.family == family
    assert prepared.graph.outputs[0].shape == [1, 80, 16 * 8 + 8 * 4 + 4 * 2]


def create_carafe(torch, pattern, window):
    functional = torch.nn.functional

    class Carafe(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encode = torch.nn.Conv2d(6, 4 * window**2, 3, padding=1)

        def forward(self, x):
            x = x.relu()
            n, c, h, w = map(int, x.shape)
            weights = functional.pixel_shuffle(8 * self.encode(x), 2).softmax(1)
            if pattern == "windows":
                weights = weights.unfold(2, 2, 2).unfold(3, 2, 2).reshape(n, -1, h, w, 4)
                padded = functional.pad(x, [window // 2] * 4).reshape(n, c, h + 2, w + 2)
                patches = padded.unfold(2, window, 1).unfold(3, window, 1).reshape(n, c, h, w, -1)
                mixed = patches.permute(0, 2, 3, 1, 4) @ weights.permute(0, 2, 3, 1, 4)
                return functional.pixel_shuffle(mixed.reshape(n, h, w, -1).permute(0, 3, 1, 2), 2)
            upsampled = functional.interpolate(x, scale_factor=2)
            patches = functional.unfold(upsampled, window, dilation=2, padding=window // 2 * 2)
            patches = patches.view(n, c, -1, 2 * h, 2 * w)
            if pattern == "einsum":
                return torch.einsum("bkhw,bckhw->bchw", weights, patches)
            return (patches * weights.unsqueeze(1)).sum(2)

    return Carafe()


@both_exporters
@pytest.mark.parametrize(("pattern", "window"), [("einsum", 5), ("product", 3), ("windows", 3)])
def test_carafe_is_lowered_without_gathers_and_compiles(
    torch, export_module, dynamo, pattern, window
):
    original = export_module(create_carafe(torch, pattern, window), (2, 6, 8, 10), dynamo)
    rewritten = apply_rewrites(original, batch=3)
    assert [outcome.rewrite for outcome in rewritten.outcomes] == ["batch", "CARAFE"]
    assert not count_ops(rewritten.model).keys() & {"Einsum", "Gather", "Slice", "Resize"}
    assert_equivalent(original, rewritten.model, count=6)
    assert build_plan(tensorrt_rtx, rewritten.model.SerializeToString())
