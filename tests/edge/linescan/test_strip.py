"""Tiling and merging with a fake detector of black pixels, then in the line runtime."""

import json
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from edge import InputError, Reason, Result, Verdict
from edge.bundle.directory import Bundle
from edge.cameras.protocol import Frame
from edge.linescan.config import StripConfig
from edge.linescan.strip import StripScanner
from edge.preprocess.letterbox import PreprocessSpec
from edge.regions.protocol import FrameContext, inspect_regions
from tests.support.line import get_good_bits, stop_and_get_counts
from tests.support.tiny_bundle import write_tiny_bundle

BLOCK_COUNT, TILE_PX, OVERLAP_PX = 6, 64, 16


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    tiny = Bundle.open(write_tiny_bundle(tmp_path_factory.mktemp("strip") / "tiny")).manifest
    return replace(
        tiny, preprocess=PreprocessSpec(TILE_PX, TILE_PX, 1, "centre"), input_limits=None
    )


def detect_black_pixels(tiles):
    results = []
    for tile in tiles:
        assert max(tile.shape) <= TILE_PX
        corners = cv2.connectedComponentsWithStats(np.uint8(tile == 0))[2][1:, :4]
        boxes = np.hstack([corners[:, :2], corners[:, :2] + corners[:, 2:]]).astype(np.float32)
        decision = (Verdict.REJECT, Reason.DEFECT) if len(boxes) else (Verdict.PASS, Reason.GOOD)
        ones = np.ones(len(boxes))
        results.append(Result(*decision, "", np.zeros(2), boxes, ones, ones.astype(int)))
    return results


inspect_for_black_pixels = partial(inspect_regions, inspect_batch=detect_black_pixels)


def scan_strip(manifest, strip, lost=(), overlap=OVERLAP_PX):
    """Return each block's result, and each defect's left, top, right and bottom on the strip."""
    scanner = StripScanner("strip", StripConfig(mm_per_px=1, overlap_px=overlap), manifest)
    frames = [
        Frame(n, 0, block) for n, block in enumerate(np.split(strip, BLOCK_COUNT)) if n not in lost
    ]
    results = {
        frame.trigger_count - 1: result
        for input_frame in (*frames, Frame(BLOCK_COUNT, 0, None))
        for frame, result in scanner.scan(input_frame, inspect_for_black_pixels)
    }
    defects = [
        (d.across_mm - d.width_mm / 2, top, d.across_mm + d.width_mm / 2, top + d.length_mm)
        for block, result in results.items()
        for d in result.findings
        for top in [block * len(strip) // BLOCK_COUNT + d.along_mm - d.length_mm / 2]
    ]
    return results, sorted(defects)


@given(st.integers(20, 300), st.integers(OVERLAP_PX, 150), st.data())
def test_defect_of_any_size_is_reported_once_and_rejects_its_blocks(manifest, width, rows, data):
    left, right = sorted(data.draw(st.sets(st.integers(0, width), min_size=2, max_size=2)))
    top, bottom = sorted(
        data.draw(st.sets(st.integers(0, rows * BLOCK_COUNT), min_size=2, max_size=2))
    )
    strip = np.full((rows * BLOCK_COUNT, width), 200, np.uint8)
    strip[top:bottom, left:right] = 0
    results, defects = scan_strip(manifest, strip)
    assert defects == [(left, top, right, bottom)]
    for block in range(1, BLOCK_COUNT - 1):
        is_clean = strip[block * rows : (block + 1) * rows].all()
        assert results[block].verdict == ("pass" if is_clean else "reject")


@given(st.integers(20, 300), st.integers(OVERLAP_PX, 150), st.data())
def test_standalone_block_has_scan_tile_size_and_rejects_any_defect(manifest, width, rows, data):
    config = StripConfig(mm_per_px=1, overlap_px=OVERLAP_PX)
    splitter = config.create_splitter(manifest.classes, (TILE_PX, TILE_PX))
    block = np.full((rows, width), 200, np.uint8)
    row, column = (data.draw(st.integers(0, side - 1)) for side in block.shape)
    block[row, column] = 0
    split = splitter.split(block, FrameContext())
    tiles = [region.image for region in split.regions]
    assert {tile.shape[::-1] for tile in tiles} == {splitter.get_input_wh((width, rows))}
    result = splitter.merge(split, detect_black_pixels(tiles)).result
    assert result.verdict == "reject"
    assert {*map(tuple, result.boxes_xyxy.tolist())} == {(column, row, column + 1, row + 1)}


def test_defects_that_do_not_touch_are_not_merged(manifest):
    strip = np.full((600, 200), 200, np.uint8)
    boxes = [(10, 90, 20, 110), (10, 112, 20, 300), (22, 95, 150, 105)]
    for left, top, right, bottom in boxes:
        strip[top:bottom, left:right] = 0
    assert scan_strip(manifest, strip)[1] == boxes


@pytest.mark.parametrize("seed", range(3))
def test_dense_defects_are_merged_until_no_two_touch(manifest, seed):
    strip = np.full((600, 400), 200, np.uint8)
    for top, left in np.random.default_rng(seed).integers(0, [594, 394], (900, 2)):
        strip[top : top + 6, left : left + 6] = 0
    # One block, since a defect that has been reported cannot be joined to a later one.
    scanner = StripScanner("strip", StripConfig(mm_per_px=1, overlap_px=OVERLAP_PX), manifest)
    frames = (Frame(1, 0, strip), Frame(2, 0, None))
    *_, (_, result) = (
        pair for frame in frames for pair in scanner.scan(frame, inspect_for_black_pixels)
    )
    covered = np.zeros((601, 401), int)
    for d in result.findings:
        left, top = int(d.across_mm - d.width_mm / 2), int(d.along_mm - d.length_mm / 2)
        covered[top : top + int(d.length_mm) + 1, left : left + int(d.width_mm) + 1] += 1
    assert covered.max() == 1 and covered[:-1, :-1][strip == 0].all()
    assert 300 < len(result.findings) < 900


def test_lost_block_and_its_neighbors_are_not_inspected(manifest):
    strip = np.full((600, 200), 200, np.uint8)
    strip[290:410, 50:60] = 0
    results, defects = scan_strip(manifest, strip, lost=[3])
    assert defects == [(50, 290, 60, 300), (50, 400, 60, 410)]
    verdicts = [results[block].verdict for block in range(BLOCK_COUNT)]
    assert verdicts == [None, "pass", "reject", None, "reject", None]
    results, _ = scan_strip(manifest, np.full_like(strip, 200), lost=[3])
    assert [block for block, result in results.items() if result.verdict] == [1]


def test_overlap_too_large_for_tile_or_block_raises_input_error(manifest):
    with pytest.raises(InputError, match="overlap_px"):
        scan_strip(manifest, np.ones((600, 200), np.uint8), overlap=TILE_PX // 2 + 1)
    with pytest.raises(InputError, match="10 lines"):
        scan_strip(manifest, np.ones((60, 200), np.uint8))


def test_report_lists_strip_defect_by_position(line, tmp_path):
    strip = np.random.default_rng(0).integers(195, 205, (BLOCK_COUNT * 128, 8192), np.uint8)
    strip[300:450, 4000:4100] -= 160
    line.images = tmp_path / "blocks"
    line.images.mkdir()
    for index, block in enumerate(np.split(strip, BLOCK_COUNT)):
        cv2.imwrite(str(line.images / f"{index}.png"), block)
    table = {"mm_per_px": 0.25, "tile_px": 32, "overlap_px": 4, "report": "strip.jsonl"}
    line.open_pseudo_terminal(), line.start(line.create_simulated_station(strip=table))
    line.synchronize()
    line.trigger(BLOCK_COUNT)
    assert get_good_bits(line.wait_for_part(5), 5) == [False, True, False, False, True]
    stop_and_get_counts(line.station)
    rows = map(json.loads, (tmp_path / "strip.jsonl").read_text().splitlines())
    ((start_mm, defect),) = [(row["start_mm"], item) for row in rows for item in row["findings"]]
    position = (defect["across_mm"], start_mm + defect["along_mm"], defect["length_mm"])
    assert position == pytest.approx((4050 / 4, 375 / 4, 150 / 4), abs=32 / 4)
