"""Bundles that load in a millisecond: a classifier for which a dark frame is a defect."""

from typing import get_args

import numpy as np
import onnx.parser

from edge.bundle.directory import write_bundle
from edge.bundle.manifest import FORMAT_VERSION, GoldenImage, Graph, Manifest, Precision, Variant
from edge.core.class_rule import ClassRule
from edge.core.result import Verdict
from edge.heads import ClassifierHead
from edge.io.images import encode_png
from edge.preprocess.letterbox import PreprocessSpec
from edge.quality.image_quality import ImageQualityLimits
from edge.quality.input_limits import InputLimits, SizeRange

_GRAPH = """
<ir_version: 9, opset_import: ["": 19], doc_string: "{title}">
tiny (uint8[1, 16, 16, 1] images) => (float[1, 2, 1] logits)
<float limit = {{{limit}}}, float[1, 2, 1] signs = {{1, -1}}, float one = {{1}}, int8 zero = {{0}}>
{{
    pixels = Cast <to = 1> (images)
    mean = ReduceMean <keepdims = 0> (pixels)
    excess = Sub(mean, limit)
    {rounding}
    logits = Mul(rounded, signs)
}}
"""
_INT8 = "levels = QuantizeLinear(excess, one, zero) rounded = DequantizeLinear(levels, one, zero)"
ANY_FRAME = InputLimits([SizeRange((1, 2**20), (1, 2**20), (0, 2**20))], "any", (16, 16))


def create_frame(level):
    """Return a noisy 16x16 grayscale frame with the mean brightness `level`."""
    return (level + np.random.default_rng(0).integers(-3, 4, (16, 16))).astype(np.uint8)


def write_tiny_bundle(directory, brightness_threshold=100, is_valid=True, input_limits=ANY_FRAME):
    """Write a bundle that rejects frames darker than `brightness_threshold` (50 to 200).

    If `is_valid` is false, the bundle fails golden validation.
    """
    files, graphs, golden = {}, [], []
    for variant in get_args(Variant):
        rounding = _INT8 if "int8" in variant else "rounded = Identity(excess)"
        text = _GRAPH.format(
            title=variant, limit=brightness_threshold if is_valid else 0, rounding=rounding
        )
        graphs.append(Graph(f"graphs/{variant}.scores.b1.onnx", variant, "scores", 1))
        files[graphs[-1].path] = onnx.parser.parse_model(text).SerializeToString()
    for level, verdict, scores in ((220, Verdict.PASS, [1, 0]), (30, Verdict.REJECT, [0, 1])):
        golden.append(
            GoldenImage(f"{level}.png", verdict, dict.fromkeys(get_args(Precision), scores))
        )
        files[golden[-1].path] = encode_png(create_frame(level))
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        classes=[ClassRule("light", "good"), ClassRule("dark")],
        preprocess=PreprocessSpec(16, 16, 1, "stretch"),
        head=ClassifierHead(),
        image_quality_limits=ImageQualityLimits({}),
        batch_sizes=[1],
        graphs=graphs,
        golden=golden,
        score_tolerance=dict.fromkeys(get_args(Precision), 0.05),
        accuracy="proven",
        provenance={},
        sha256={},
        input_limits=input_limits,
    )
    write_bundle(directory, manifest, files)
    return directory
