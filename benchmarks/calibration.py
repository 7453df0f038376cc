"""Measures the accuracy loss of each calibration method on a dataset's validation split.

Needs the `bench` extra. NNCF's graph runs on OpenVINO, and all others on ONNX Runtime.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import peer
from tabulate import tabulate

from calib.calibration.image_statistics import compute_sample_statistics
from calib.calibration.ranges import round_scales_to_fp16
from calib.calibration.selection import is_defective, select_images
from calib.datasets import Sample, load_dataset
from calib.evaluation.accuracy import Evaluation
from calib.evaluation.accuracy_gate import compare_accuracy
from calib.evaluation.predictions import Predict, create_predictor, predict_samples
from edge.backends.openvino import openvino
from edge.rules.thresholds import VerdictPolicy
from export.graph.editing import load_model
from export.model.prepare_model import PreparedModel, Target, prepare_model
from export.model.source import MetadataOverrides, SourceModel
from export.pipeline.build import validate_float_model
from export.quantization.search import MixedPrecisionSearch, QuantizationConfig
from export.rewrites.apply import apply_rewrites
from export.targets.serialization import serialize_variant


def quantize_with_flawgate(
    prepared: PreparedModel,
    policy: VerdictPolicy,
    config: QuantizationConfig,
    range_factor: float = 1,
) -> Predict:
    """Quantize with `config`, multiplying every activation range by `range_factor`."""
    scales = round_scales_to_fp16(range_factor * np.array(config.compute_scales())).tolist()
    return create_predictor(
        prepared.create_runner(serialize_variant(config.graph, "int8-fp32", config.plan, scales)),
        policy,
    )


def quantize_with_onnx_runtime(
    source: SourceModel, policy: VerdictPolicy, samples: Sequence[Sample]
) -> Predict:
    """Quantize the convolutions with ONNX Runtime's default min-max ranges, as TensorRT needs."""
    from onnxruntime import quantization

    model = apply_rewrites(source.model).model  # ONNX Runtime cannot quantize computed kernels
    feeds = ({model.graph.input[0].name: batch} for batch in peer.generate_inputs(source, samples))
    convs = [node for node in model.graph.node if node.op_type == "Conv"]
    with tempfile.TemporaryDirectory() as directory:
        quantization.quantize_static(
            model,
            Path(directory) / "int8.onnx",
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            nodes_to_quantize=[conv.name for conv in convs if len(conv.input) == 3],
            op_types_to_quantize=["Conv"],
            per_channel=True,
            extra_options={
                "ActivationSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": ["Conv"],
            },
        )
        quantized = onnx.load(Path(directory) / "int8.onnx")
    return replace(source, model=quantized).create_predictor(policy)


def quantize_with_nncf(
    source: SourceModel, policy: VerdictPolicy, samples: Sequence[Sample]
) -> Predict:
    """Quantize with NNCF, using Ultralytics' settings."""
    quantized = peer.quantize_with_nncf(source, samples)
    compiled = openvino.Core().compile_model(quantized, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return source.create_predictor_on(lambda batch: compiled(batch)[0], policy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an Ultralytics detector")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--ruin", type=float, nargs="*", default=[], help="range scale factors")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    prepared = prepare_model(load_model(arguments.model), MetadataOverrides(), Target())
    source = prepared.source
    dataset = load_dataset(arguments.data).reorder_classes([rule.name for rule in source.classes])
    reference, _ = validate_float_model(
        source, VerdictPolicy(source.classes, exclusive=False), dataset.val
    )
    policy = reference.policy
    selected, tuning = select_images(
        compute_sample_statistics(dataset.train, prepared.preprocess, "reading"), policy.defect_ids
    )
    shuffled = random.Random(0).sample(dataset.train, len(dataset.train))
    good = [sample for sample in shuffled if not is_defective(sample, policy.defect_ids)]
    search = MixedPrecisionSearch(prepared, policy, serialize=serialize_variant)
    quantize = partial(quantize_with_flawgate, prepared, policy)
    random_images = shuffled[: len(selected)]

    def generate_methods() -> Iterator[tuple[str, Predict]]:
        yield "ours", quantize(config := search.find_config(selected, tuning))
        yield "ours, no search", quantize(search.find_config(selected, []))
        if good:
            yield "good parts only", quantize(search.find_config(good[: len(selected)], []))
        yield "random images", quantize(search.find_config(random_images, []))
        yield "ONNX Runtime", quantize_with_onnx_runtime(source, policy, random_images)
        yield "NNCF", quantize_with_nncf(source, policy, random_images)
        for factor in arguments.ruin:
            yield f"ours, ranges x{factor:g}", quantize(config, factor)

    rows = []
    for name, predict in generate_methods():
        evaluation = Evaluation(predict_samples(predict, dataset.val, name), policy)
        comparison = compare_accuracy(reference, evaluation)
        end = -1 if comparison.reference.good_parts else None  # the false-reject rate is last
        class_losses = [loss.points for loss in comparison.losses[1:end]]
        rows.append(
            {
                "method": name,
                "map50_lost": round(comparison.losses[0].points, 2),
                "worst_class_lost": round(max(class_losses), 2),
                "score_shift": round(comparison.score_shift, 3),
                "more_escapes": comparison.int8.escapes - comparison.reference.escapes,
                "gate": "fails" if comparison.failures else "passes",
            }
        )
    print(json.dumps(rows) if arguments.json else tabulate(rows, "keys"))


if __name__ == "__main__":
    main()
