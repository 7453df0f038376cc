import json

import cv2
import numpy as np
import pytest

from calib.datasets import load_dataset
from calib.synthetic import cigarettes, pellets, tablets
from calib.synthetic.dataset import SimulationOptions, write_dataset
from edge.io.images import list_images, read_image
from edge.regions.pellets import find_outlines
from tests.support.commands import run_flawgate


@pytest.mark.parametrize("size", [(256, 256), (640, 512)])
@pytest.mark.parametrize("seed", range(15))
def test_draw_crack_is_thin_and_faint_at_any_size(seed, size):
    scene = tablets.Scene(np.random.default_rng(seed), size)
    before = scene.pixels.copy()
    line = tablets.draw_crack(scene)
    depth = (before - scene.pixels)[..., 1]
    assert depth[line].min() >= 15 and depth.max() <= 40 and not depth[~line].any()
    assert np.median(line.sum(0)[line.any(0)]) <= 2 or np.median(line.sum(1)[line.any(1)]) <= 2
    assert scene.radial_distance[line].max() < 1


def test_render_tablet_gives_valid_boxes_and_every_distractor():
    rendered = [
        tablets.render_tablet(np.random.default_rng(i), (128, 160), [i % 5]) for i in range(100)
    ]
    boxes = np.vstack([tablet.boxes_xyxy for tablet in rendered])
    assert (boxes[:, 2:] - boxes[:, :2] > 4).all() and (boxes[:, 2:] <= [128, 160]).all()
    assert {name for tablet in rendered for name in tablet.distractors} == {
        "glare",
        "powder",
        "track_scratch",
    }


def test_write_dataset_images_depend_on_seed_and_not_on_count(tmp_path):
    for name, count, seed in (("a", 10, 1), ("b", 20, 1), ("c", 10, 2)):
        write_dataset(tmp_path / name, SimulationOptions({"train": count, "val": 5}, seed=seed))
    a, b, c = ((tmp_path / name / "images/train/000004.png").read_bytes() for name in "abc")
    assert a == b != c
    assert a != (tmp_path / "a/images/val/000004.png").read_bytes()
    labels = [sample.class_ids for sample in load_dataset(tmp_path / "a").train]
    assert set(np.concatenate(labels)) == {0, 1, 2, 3, 4} and sum(map(np.size, labels)) >= 7


@pytest.mark.parametrize("rows", [128, 512])
def test_belt_blocks_concatenated_match_ground_truth(rows):
    blocks, block_pellets = zip(
        *pellets.generate_belt_blocks(6, (2048, rows), 0.5, seed=3, per_megapixel=60), strict=True
    )
    truth, belt = [pellet for group in block_pellets for pellet in group], np.vstack(blocks)
    assert len(find_outlines(belt, 60, 30)) == len(truth) > 30
    assert np.median(belt) == pytest.approx(60, abs=1)
    assert sum(not 25 < pellet.centre_xy[1] < rows - 25 for pellet in truth) > 3
    _, background = cv2.connectedComponents((belt < 105).view(np.uint8), connectivity=4)
    _, regions = cv2.connectedComponents((background != background[0, 0]).view(np.uint8))
    specks = cv2.morphologyEx(belt, cv2.MORPH_BLACKHAT, np.ones((13, 13)))
    specks *= cv2.erode((regions > 0).view(np.uint8), np.ones((5, 5)))
    for pellet in truth:
        x, y = pellet.centre_xy
        mask = regions == regions[y + rows * pellet.block, x]
        assert mask.sum() == pytest.approx(np.pi / 4 * np.prod(pellet.axes_px), rel=0.06)
        assert (specks[mask].max() > 35) == bool(pellet.spot_count)


def test_simulate_pellets_writes_crops_and_blocks(tmp_path):
    counts = ("--train", 20, "--val", 10, "--test", 4, "--defect-share", 0.25)
    run_flawgate("simulate", "pellets", *counts, "--blocks", 2, "--size", "2048x256", cwd=tmp_path)
    directory = tmp_path / "pellets"
    dataset = load_dataset(directory)
    assert dataset.class_names == ["good", "spotted"] and not dataset.duplicate_paths
    assert np.bincount([sample.class_ids[0] for sample in dataset.train]).tolist() == [15, 5]
    assert read_image(dataset.val[0].path).shape == (50, 50)
    assert [read_image(path).shape for path in list_images(directory / "blocks")] == [
        (256, 2048)
    ] * 2
    truth = json.loads((directory / "blocks.json").read_text())
    assert {pellet["block"] for pellet in truth} == {0, 1}


@pytest.mark.parametrize("class_id", range(1, 6), ids=cigarettes.CLASS_NAMES[1:])
def test_cigarette_painter_draws_on_filter_or_rod_by_class(class_id):
    for seed in range(5):
        part = cigarettes.Cigarette(np.random.default_rng(seed), cigarettes.FRAME_WH)
        before = part.colors.copy()
        cigarettes.PAINTERS[cigarettes.CLASS_NAMES[class_id]](part)
        changed = np.abs(part.colors - before).max(axis=2) > 0.08
        changed &= np.abs(part.y - part.axis) < part.radius
        on_filter = cigarettes.CLASS_NAMES[class_id] == "filter_spot"
        assert changed.sum() > 30 and (part.x[changed].mean() < part.joint) == on_filter


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tablets", "--blocks", 2), "drop --blocks"),
        (("tablets", "--val", -1), "--val -1: cannot be negative"),
        (("tablets", "--train", 0, "--val", 0, "--test", 0), "are all 0"),
        (("pellets", "--size", "512x512"), "add --blocks"),
        (("cigarettes", "--size", "256x256"), "a long frame"),
    ],
)
def test_simulate_with_invalid_options_exits_2(tmp_path, arguments, message):
    assert message in run_flawgate("simulate", *arguments, cwd=tmp_path, status=2).stderr
    assert not any(tmp_path.iterdir())
