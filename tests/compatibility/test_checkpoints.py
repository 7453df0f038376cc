"""Training checkpoints that 24889b3 wrote, and the state-dict keys of each system."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.compatibility.conftest import (
    DISTILLED_TRAINING,
    assert_contains,
    assert_json_keys,
    describe_new_checkpoints,
    read_json,
    run_toolchain,
)

pytestmark = pytest.mark.usefixtures("torch", "workspace")


def test_stored_checkpoint_resumes_to_released_model(torch):
    from onnx.reference import ReferenceEvaluator

    progress = json.loads(torch.load("interrupted.ckpt", weights_only=True)["progress"])
    assert len(progress["epochs"]) == 1
    output = run_toolchain(*DISTILLED_TRAINING, "-o", "interrupted.onnx")
    assert_json_keys("train", output)
    # The duration of an epoch that was repeated would differ.
    assert_contains(output["epochs"][0], progress["epochs"][0])
    assert len(output["epochs"]) == 3
    assert Path("interrupted.gradcam.png").is_file()
    images = np.random.default_rng(0).random((1, 3, 32, 32), np.float32)
    actual, expected = (
        ReferenceEvaluator(path).run(None, {"images": images})[0]
        for path in ("interrupted.onnx", "expected/finished.onnx")
    )
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_new_checkpoints_keep_released_settings_and_state_dict_keys():
    """A released checkpoint of these systems would not resume if either differed."""
    checkpoints = describe_new_checkpoints("boxes")
    for system in ("yolo11-dynamic", "yolov8-vsc", "yolox", "resnest"):
        expected = read_json(f"expected/checkpoint-{system}.json")
        assert_contains(checkpoints[system]["run"], expected["run"], path=system)
        assert checkpoints[system]["shapes"] == expected["shapes"], system
