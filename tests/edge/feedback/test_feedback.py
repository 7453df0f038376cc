"""The `feedback` and `replay` commands."""

import json
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace

from calib.datasets import load_dataset, read_dataset
from edge.bundle.directory import Bundle
from edge.cameras.protocol import Frame
from edge.io.images import read_image
from edge.linescan.config import PelletsConfig, StripConfig, create_splitter
from edge.linescan.pellets import PelletScanner
from edge.linescan.strip import StripScanner
from edge.preprocess.input_crop import InputCrop
from edge.regions.protocol import Box, inspect_regions
from edge.station.camera_pipeline import identify_model
from tests.edge.records.harness import BAD, DOUBTFUL, GOOD, NEARLY
from tests.support.tiny_bundle import write_tiny_bundle
from zoo.data.merging import merge_datasets

FULL_BOX = (0, 0, 16, 16)


def test_feedback_for_detector_merges_with_training_data(
    records_harness, bundle, tablets, tmp_path
):
    records_harness.bundle = bundle
    images = [read_image(path) for path in sorted((tablets / "images/test").iterdir())[:3]]
    records_harness.run(*images, images[0] // 8)
    records_harness.decide(1, "good")
    records_harness.decide(2, "defect", ("spot", (64, 32, 128, 96)), ("crack", (0, 0, 256, 256)))
    records_harness.decide(4, "good")
    output = tmp_path / "feedback"
    assert records_harness.json("feedback", "-o", output)["left_out"] == {
        "rejected for appearance": 1
    }
    dataset = read_dataset(output)
    background, labeled = dataset.train
    assert np.array_equal([read_image(sample.path) for sample in dataset.train], images[:2])
    assert background.class_ids.size == 0
    assert [dataset.class_names[index] for index in labeled.class_ids] == ["spot", "crack"]
    assert np.allclose(labeled.boxes_xyxy * 256, [(64, 32, 128, 96), (0, 0, 256, 256)], atol=0.01)

    # `train --from` takes both directories; `build` takes one data.yaml that lists both.
    original = merge_datasets([tablets], needs_boxes=True)
    assert len(merge_datasets([tablets, output], True, original.inventory).fresh) == 2
    both = {
        "train": [str(tablets / "images/train"), "feedback/images/train"],
        "val": str(tablets / "images/val"),
        "names": dataset.class_names,
    }
    (tmp_path / "both.yaml").write_text(json.dumps(both))
    assert len(load_dataset(tmp_path / "both.yaml").train) == len(original.train) + 2


def test_feedback_omits_good_frame_without_required_good_box(records_harness, tmp_path):
    records_harness.run(DOUBTFUL, DOUBTFUL)
    records_harness.sql("UPDATE setups SET family = 'yolo'")
    records_harness.decide(1, "good")
    records_harness.decide(2, "good", ("light", FULL_BOX))
    exported = records_harness.json("feedback", "-o", tmp_path / "out")
    assert exported["left_out"] == {"good, but with no box of a good class": 1}
    assert [s.class_ids.tolist() for s in read_dataset(tmp_path / "out").train] == [[0]]


def test_feedback_for_classifier_writes_frame_to_one_class_directory(records_harness, tmp_path):
    records_harness.run(DOUBTFUL, NEARLY, BAD)
    records_harness.decide(1, "good")
    records_harness.decide(2, "defect", ("light", FULL_BOX), ("dark", (2, 2, 5, 5)))
    frames = records_harness.json("feedback", "-o", tmp_path / "out")["frames"]
    assert frames == {"false_alarm": 1, "escape": 1}
    dark, light = read_dataset(tmp_path / "out").train
    assert (dark.path.parent.name, light.path.parent.name) == ("dark", "light")
    assert np.array_equal([read_image(dark.path), read_image(light.path)], [NEARLY, DOUBTFUL])


def test_replay_lists_the_verdicts_that_would_change(records_harness, tmp_path):
    records_harness.run(GOOD, NEARLY, DOUBTFUL, BAD, BAD)
    records_harness.decide(3, "defect", ("dark", FULL_BOX))
    (records_harness.records / "images/0/5-0.tiff").write_bytes(b"")
    unchanged = records_harness.json("replay", records_harness.bundle)
    assert (unchanged["frames"], unchanged["unreadable"], unchanged["changes"]) == (4, 1, [])
    lenient = records_harness.json(
        "replay", write_tiny_bundle(tmp_path / "lenient", brightness_threshold=60)
    )
    changes = [(c["part_id"], c["old"], c["new"], c["decision"]) for c in lenient["changes"]]
    assert changes == [(3, "review", "pass", "defect")] and lenient["defects_newly_passed"] == 1
    assert "2 of 4 verdicts" in records_harness.command(
        "replay", write_tiny_bundle(tmp_path / "strict", brightness_threshold=150)
    )


def record_block(records_harness, scanner, block, blank):
    """Scan as the line runtime does: a block's result comes with the next block."""
    with records_harness.recording():
        *_, (_, view) = (
            scanned
            for count, image in enumerate((blank, block, blank))
            for scanned in scanner.scan(
                Frame(count, 0, image), records_harness.inspector.inspect_regions
            )
        )
        records_harness.hand_over(view._replace(model=identify_model(records_harness.inspector)))
    return view


@pytest.mark.parametrize("kind", ["strip", "pellets"])
def test_line_scan_feedback_and_replay_use_the_model_inputs(records_harness, tmp_path, kind):
    blank = np.random.default_rng(0).integers(234, 247, (256, 512), np.uint8)
    block = blank.copy()
    block[40:120, 200:280] -= 160
    if kind == "strip":
        table = {"mm_per_px": 0.1, "tile_px": 32, "overlap_px": 4}
    else:
        table = {"mm_per_px": 0.1, "background": 240}
    records_harness.configure({kind: table})
    with records_harness.recording():
        manifest = records_harness.inspector.bundle.manifest
    scanner = (
        StripScanner("top", StripConfig(**table), manifest)
        if kind == "strip"
        else PelletScanner("top", PelletsConfig(**table), manifest)
    )
    records_harness.bundle = write_tiny_bundle(tmp_path / "strict", brightness_threshold=190)
    assert record_block(records_harness, scanner, block, blank).verdict == "reject"
    assert records_harness.json("replay", records_harness.bundle)["changes"] == []
    (change,) = records_harness.json(
        "replay", write_tiny_bundle(tmp_path / "lenient", brightness_threshold=50)
    )["changes"]
    assert change["new"] == "pass"
    records_harness.decide(1, "good")
    records_harness.command("feedback", "-o", tmp_path / "out")
    crops = [read_image(path) for path in (tmp_path / "out/train/light").iterdir()]
    assert crops and all(crop.mean() < 190 and max(crop.shape) < 200 for crop in crops)


def test_feedback_for_strip_detector_writes_tiles(records_harness, bundle, good_frame, tmp_path):
    records_harness.bundle, table = bundle, {"mm_per_px": 0.1}
    records_harness.configure({"strip": table})
    block = np.hstack([good_frame] * 3)
    with records_harness.recording():
        records_harness.hand_over(records_harness.view(good_frame)._replace(image=block))
    records_harness.decide(1, "defect", ("spot", (700, 100, 720, 140)))
    records_harness.command("feedback", "-o", tmp_path / "out")
    (tile,) = read_dataset(tmp_path / "out").train
    assert np.array_equal(read_image(tile.path), block[:, 512:])
    assert np.allclose(tile.boxes_xyxy * 256, [(188, 100, 208, 140)], atol=0.01)


@pytest.mark.parametrize("tile_px", [None, 47, 64])
@pytest.mark.parametrize("input_crop", [None, InputCrop((32, 20), (0.25, 0.1, 0.75, 0.9), (0, 0))])
def test_feedback_tile_size_matches_scanner_tile_size(tiny_bundle, input_crop, tile_px):
    manifest = Bundle.open(tiny_bundle).manifest
    manifest = replace(manifest, preprocess=replace(manifest.preprocess, input_crop=input_crop))
    config, block = StripConfig(mm_per_px=1, tile_px=tile_px, overlap_px=2), np.zeros((99, 99))
    inspect = Mock(side_effect=InterruptedError)
    inspect_block = partial(inspect_regions, inspect_batch=inspect)
    with pytest.raises(InterruptedError):
        next(StripScanner("top", config, manifest).scan(Frame(1, 0, block), inspect_block))
    model = identify_model(Mock(bundle=Mock(manifest=manifest)))
    splitter = create_splitter(config, model.classes, (model.input_width, model.input_height))
    tile = splitter.crop_region(block, Box.from_image(block)).image
    assert {scanned_tile.shape for scanned_tile in inspect.call_args.args[0]} == {tile.shape}


@pytest.mark.parametrize(
    ("rows", "columns", "level"),
    [((130, 200), (250, 450), 80), ((150, 190), (300, 340), 220)],
    ids=["clump", "faint object"],
)
def test_replay_keeps_reject_for_clump_or_foreign_object_beside_a_defect(
    records_harness, tmp_path, rows, columns, level
):
    blank = np.random.default_rng(0).integers(234, 247, (256, 512), np.uint8)
    block = blank.copy()
    block[20:100, 60:140] -= 160
    block[slice(*rows), slice(*columns)] = level
    table = {"mm_per_px": 0.1, "background": 240}
    records_harness.configure({"pellets": table})
    records_harness.bundle = write_tiny_bundle(tmp_path / "strict", brightness_threshold=190)
    scanner = PelletScanner(
        "top", PelletsConfig(**table), Bundle.open(records_harness.bundle).manifest
    )
    assert record_block(records_harness, scanner, block, blank).reason == "defect"
    lenient = write_tiny_bundle(tmp_path / "lenient", brightness_threshold=50)
    replay = records_harness.json("replay", lenient)
    assert (replay["frames"], replay["changes"]) == (1, [])


def test_feedback_keeps_one_pixel_label_of_whole_frame(records_harness, tmp_path):
    records_harness.run(DOUBTFUL)
    records_harness.sql("UPDATE setups SET family = 'yolo'")
    records_harness.decide(1, "defect", ("dark", (3, 3, 4, 12)))
    records_harness.command("feedback", "-o", tmp_path / "out")
    assert [s.class_ids.tolist() for s in read_dataset(tmp_path / "out").train] == [[1]]
