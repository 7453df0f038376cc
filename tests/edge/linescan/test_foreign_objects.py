"""Objects that the `contrast` threshold misses, on simulated belts under default settings."""

import cv2
import msgspec
import numpy as np
import pytest

from edge import Inspector
from edge.cameras.protocol import Frame
from edge.linescan.config import PelletsConfig
from edge.linescan.pellets import PelletScanner
from edge.regions.protocol import FrameContext
from tests.support.tiny_bundle import write_tiny_bundle

BLOCK_COUNT, ROWS, WIDTH, LEVEL = 6, 256, 1022, 60


@pytest.fixture(scope="module")
def inspector(tmp_path_factory):
    bundle = write_tiny_bundle(tmp_path_factory.mktemp("belt") / "tiny")
    with Inspector(bundle, "onnxruntime") as inspector:
        yield inspector


@pytest.fixture(scope="module")
def find_rejected_blocks(inspector):
    def find(belt, **settings):
        """Return the indices of the blocks that do not pass, without the first and last."""
        config = PelletsConfig(mm_per_px=1, background=LEVEL, **settings)
        scanner = PelletScanner("belt", config, inspector.bundle.manifest)
        return [
            frame.trigger_count - 1
            for count, block in enumerate(split_blocks(belt))
            for frame, result in scanner.scan(Frame(count, 0, block), inspector.inspect_regions)
            if count > 1 and result.verdict != "pass"
        ]

    return find


def split_blocks(belt):
    return np.split(belt.round().clip(0, 255).astype(np.uint8), len(belt) // ROWS)


def draw_belt(sigma=2, block_count=BLOCK_COUNT, seed=0):
    """Sensor noise, on columns that differ in gain."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((block_count * ROWS, WIDTH), np.float32)
    return LEVEL + sigma * noise + rng.standard_normal(WIDTH, np.float32)


def add_pellets(belt, seed=0):
    """Good pellets with a blurred edge and a shadow, at any offset from the blocks' edges."""
    rng, drawn = np.random.default_rng(seed), np.zeros_like(belt)
    for row in range(60, len(belt) - 60, 130):
        for column in range(70, WIDTH - 70, 140):
            x, y = (rng.integers(-15, 15, 2) + np.array([column, row])).tolist()
            cv2.circle(drawn, (x + 4, y + 4), 35, -15, -1)
            cv2.circle(drawn, (x, y), 35, 140, -1)
    return belt + cv2.GaussianBlur(drawn, (0, 0), 1.5)


@pytest.mark.parametrize(
    ("level", "diameter"),
    [(35, 70), (30, 70), (85, 70), (52, 70), (68, 30), (35, 14), (0, 10), (200, 10), (35, 200)],
)
def test_faint_or_small_object_rejects_its_blocks_at_any_position(
    find_rejected_blocks, level, diameter
):
    radius = diameter // 2
    for index, row in enumerate(range(2 * ROWS + 110, 3 * ROWS + 110, 21)):
        belt = draw_belt()
        belt += cv2.circle(np.zeros_like(belt), (index * 85, row), radius, level - LEVEL, -1)
        inner, outer = (
            {(row - extent) // ROWS, (row + extent) // ROWS} for extent in (radius - 4, radius + 4)
        )
        assert inner <= set(find_rejected_blocks(belt)) <= outer


@pytest.mark.parametrize(
    ("rows", "columns", "level", "expected"),
    [
        ((2 * ROWS + 20, 4 * ROWS + 20), (0, WIDTH), 50, [2, 3, 4]),
        ((2 * ROWS + 20, 4 * ROWS + 20), (0, 700), 50, [2, 3, 4]),
        ((2 * ROWS + 20, 2 * ROWS + 60), (0, WIDTH), 35, [2]),
        ((0, 3 * ROWS + 20), (300, 600), 35, [1, 2, 3]),
        ((2 * ROWS + 20, 3 * ROWS + 20), (501, 503), 20, [2, 3]),
    ],
    ids=["whole blocks", "most of a block", "band", "in the first block", "fiber"],
)
def test_large_object_rejects_every_block_that_it_covers(
    find_rejected_blocks, rows, columns, level, expected
):
    belt = draw_belt()
    belt[slice(*rows), slice(*columns)] += level - LEVEL
    assert find_rejected_blocks(belt)[: len(expected)] == expected


def test_large_textured_object_is_not_absorbed_as_noise(find_rejected_blocks):
    belt = draw_belt()
    texture = np.random.default_rng(1).uniform(-15, 15, (3 * ROWS // 8, WIDTH // 8))
    belt[2 * ROWS : 5 * ROWS] += cv2.resize(texture, (WIDTH, 3 * ROWS))
    assert find_rejected_blocks(belt) == [2, 3, 4]


@pytest.mark.parametrize("bgr", [(20, 45, 105), (110, 55, 50), (60, 53, 74)])
def test_object_that_differs_only_in_color_rejects_its_block(find_rejected_blocks, bgr):
    belt = np.dstack([draw_belt(seed=seed) for seed in range(3)])
    assert np.dot(bgr, (0.114, 0.587, 0.299)) == pytest.approx(LEVEL, abs=1)
    assert find_rejected_blocks(belt) == []
    belt[600:660, 300:360] += np.subtract(bgr, LEVEL)
    assert find_rejected_blocks(belt) == [2]


def test_dark_pellet_that_touches_a_good_one_rejects_its_block(find_rejected_blocks):
    belt = draw_belt()
    belt += cv2.circle(np.zeros_like(belt), (300, 640), 35, 140, -1)
    assert find_rejected_blocks(belt) == []
    belt += cv2.circle(np.zeros_like(belt), (360, 640), 25, -25, -1)
    assert find_rejected_blocks(belt) == [2]


@pytest.mark.parametrize(
    "kind", ["quiet", "noisy", "textured", "vignetted", "drifting", "flickering", "dusty"]
)
def test_good_pellets_pass_on_an_imperfect_belt(find_rejected_blocks, inspector, kind):
    belt, rng = draw_belt({"quiet": 0, "noisy": 6}.get(kind, 2), 30), np.random.default_rng(1)
    rows = np.arange(len(belt))[:, None]
    if kind == "textured":
        belt += cv2.resize(rng.normal(0, 4, (len(belt) // 8, WIDTH // 8)), belt.shape[::-1])
    elif kind == "vignetted":
        belt -= 20 * np.linspace(-1, 1, WIDTH) ** 2
    elif kind == "drifting":
        belt += 0.2 * rows / ROWS
    elif kind == "flickering":
        belt += 4 * np.sin(rows / 72)  # 100 Hz at 45,000 lines a second
    elif kind == "dusty":
        for row in range(7, len(belt), 61):
            belt[row : row + 3, 8:11] = 200
    belt = add_pellets(belt)
    assert find_rejected_blocks(belt) == []
    config = PelletsConfig(mm_per_px=1, background=LEVEL)
    for block in split_blocks(belt):  # each on its own, as `replay` inspects it
        splitter = config.create_splitter(inspector.classes)
        assert inspector.inspect_regions(block, splitter, FrameContext()).result.detail == ""


def test_dust_px_sets_the_largest_object_that_is_ignored(find_rejected_blocks):
    belt = draw_belt()
    belt[600:612, 300:312] = belt[900:902, 300:302] = 200
    rejected = [
        find_rejected_blocks(belt, **settings) for settings in ({}, {"dust_px": 16}, {"dust_px": 0})
    ]
    assert rejected == [[2], [], [2, 3]]


def test_omitted_dust_px_is_not_in_the_settings_checksum():
    assert b"dust" not in msgspec.json.encode(PelletsConfig(mm_per_px=1, background=LEVEL))
