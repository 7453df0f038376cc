"""Scans simulated belts with known pellets, using the trained classifier."""

import json

import cv2
import numpy as np
import pytest

from calib.synthetic import pellets
from edge import InputError, Inspector
from edge.cameras.protocol import Frame
from edge.linescan.config import PelletsConfig
from edge.linescan.pellets import PelletScanner
from tests.support.commands import ROOT, run_flawgate
from tests.support.line import get_good_bits, stop_and_get_counts

ROWS = 256


@pytest.fixture(scope="module")
def pellet_bundle(tmp_path_factory):
    data, bundle = (tmp_path_factory.mktemp("pellets") / name for name in ("data", "bundle"))
    # Enough good crops for the out-of-distribution check to learn those that show a neighbor.
    run_flawgate("simulate", "pellets", "-o", data, "--train", 2000, "--val", 200)
    run_flawgate(
        "build", ROOT / "examples/pellets.onnx", "--data", data, "-o", bundle, "--batch", 8
    )
    return bundle


@pytest.fixture(scope="module")
def scan(pellet_bundle):
    def scan_blocks(blocks, **settings):
        """Return a result for each block except the last."""
        config = PelletsConfig(mm_per_px=1, background=pellets.BELT_LEVEL, **settings)
        scanner = PelletScanner("belt", config, inspector.bundle.manifest)
        frames = (Frame(count, 0, block) for count, block in enumerate(blocks, 1))
        return [v for frame in frames for _, v in scanner.scan(frame, inspector.inspect_regions)][
            1:
        ]

    with Inspector(pellet_bundle, threads=1) as inspector:
        yield scan_blocks


def generate_belt(blocks, width=1024, spotted=0.3, seed=0, density=40):
    """Add empty blocks before and after, so that all the others get a verdict."""
    images, truth = zip(
        *pellets.generate_belt_blocks(blocks, (width, ROWS), spotted, seed, density), strict=True
    )
    return [
        create_empty_block(width),
        *images,
        create_empty_block(width),
        create_empty_block(width),
    ], [p for ps in truth for p in ps]


def create_empty_block(width=1024):
    return np.random.default_rng(0).normal(pellets.BELT_LEVEL, 2, (ROWS, width)).astype(np.uint8)


def pair_findings(results, truth):
    """Return each true pellet with its finding. Assert that they match one to one."""
    findings = [
        (index - 1, entry) for index, result in enumerate(results) for entry in result.findings
    ]
    found_xy = np.array(
        [(entry.across_mm, block * ROWS + entry.along_mm) for block, entry in findings]
    )
    true_xy = np.array([(p.centre_xy[0], p.block * ROWS + p.centre_xy[1]) for p in truth])
    distances = np.linalg.norm(true_xy[:, None] - found_xy, axis=2)
    assert sorted(distances.argmin(axis=1)) == list(range(len(findings)))
    assert distances.min(axis=1).max() < 1.5
    nearest = distances.argmin(axis=1)
    return [(pellet, findings[index][1]) for pellet, index in zip(truth, nearest, strict=True)]


@pytest.mark.parametrize(("seed", "width"), [(0, 8192), (1, 1024), (2, 1022), (3, 1024)])
def test_scan_reports_and_measures_each_pellet_once_across_block_edges(scan, seed, width):
    blocks, truth = generate_belt(3 if width > 2000 else 12, width, seed=seed)
    pairs = pair_findings(scan(blocks), truth)
    assert sum(not 25 < pellet.centre_xy[1] < ROWS - 25 for pellet in truth) > 5
    for pellet, finding in pairs:
        assert (finding.length_mm, finding.width_mm) == pytest.approx(pellet.axes_px, abs=2.5)
        assert finding.size_ratio == pytest.approx(pellet.axes_px[0] / pellet.axes_px[1], abs=0.04)
        assert (finding.verdict == "pass") == (pellet.spot_count == 0)
        assert finding.spots <= pellet.spot_count
    spotted = [(pellet, finding) for pellet, finding in pairs if pellet.spot_count]
    assert np.mean([finding.spots == pellet.spot_count for pellet, finding in spotted]) > 0.9
    errors = [abs(finding.largest_spot_mm - max(p.spot_diameters_px)) for p, finding in spotted]
    assert np.quantile(errors, 0.9) < 1.5


@pytest.mark.parametrize("seed", range(3))
def test_block_passes_only_if_no_defective_pellet_touches_it(scan, seed):
    blocks, truth = generate_belt(30, 512, spotted=0.2, seed=seed, density=20)
    required, allowed = set(), set()
    for pellet in (pellet for pellet in truth if pellet.spot_count):
        row = (pellet.block + 1) * ROWS + pellet.centre_xy[1]
        inner, outer = pellet.axes_px[1] / 2 - 5, pellet.axes_px[0] / 2 + 5
        required |= {(row - inner) // ROWS, (row + inner) // ROWS}
        allowed |= {(row - outer) // ROWS, (row + outer) // ROWS}
    rejected = {index for index, result in enumerate(scan(blocks)) if result.verdict != "pass"} - {
        0
    }
    assert required <= rejected <= allowed and 3 < len(rejected) < 25


@pytest.mark.parametrize(
    ("center", "axes", "level"),
    [((500, 380), (90, 40), 200), ((5, 380), (35, 35), 200), ((500, 380), (35, 35), 5)],
    ids=["a clump", "partly out of view", "a black pellet"],
)
def test_clump_cut_or_black_pellet_rejects_its_block(scan, center, axes, level):
    strip = np.tile(create_empty_block(), (4, 1))
    assert scan(np.split(strip, 4))[1].verdict == "pass"
    cv2.ellipse(strip, center, axes, 0, 0, 360, level, -1)
    assert scan(np.split(strip, 4))[1].verdict == "reject"


def test_object_longer_than_a_block_rejects_every_block_that_it_covers(scan):
    strip = np.tile(create_empty_block(), (8, 1))
    strip[2 * ROWS - 20 : 5 * ROWS + 20, 500:530] = 200
    verdicts = [result.verdict for result in scan(np.split(strip, 8))]
    assert verdicts[1:] == ["reject"] * 5 + ["pass"]


@pytest.mark.parametrize("level", [0, 40, 255])
def test_wrong_background_level_rejects_the_block(scan, level):
    result = scan(
        [create_empty_block(), np.full_like(create_empty_block(), level), create_empty_block()]
    )[1]
    assert (result.verdict, result.reason) == ("reject", "appearance")


def test_color_difference_is_relative_to_reference_or_median(scan):
    strip = cv2.cvtColor(np.tile(create_empty_block(), (3, 1)), cv2.COLOR_GRAY2BGR)
    for column, bgr in ((100, (200,) * 3), (300, (200,) * 3), (500, (140, 200, 210))):
        cv2.circle(strip, (column, 380), 35, bgr, -1)

    def measure_differences(**settings):
        findings = scan(np.split(strip, 3), **settings)[1].findings
        return [
            entry.colour_difference for entry in sorted(findings, key=lambda entry: entry.across_mm)
        ]

    # CIE76 between sRGB (200, 200, 200) and (210, 200, 140) is 31.8.
    assert measure_differences() == pytest.approx([0, 0, 31.8], abs=1)
    assert measure_differences(colour=(210, 200, 140)) == pytest.approx([31.8, 31.8, 0], abs=1)


@pytest.mark.parametrize("rows", [(100, 100), (254, 254), (256, 260)])
def test_unusable_block_size_raises_input_error(scan, rows):
    with pytest.raises(InputError, match="its blocks"):
        scan([np.resize(create_empty_block(), (count, 1024)) for count in rows])


def test_report_lists_pellets_by_position_and_marks_a_gap(line, pellet_bundle, tmp_path):
    blocks, truth = generate_belt(8, spotted=0, seed=1)
    line.bundle, line.images = pellet_bundle, tmp_path / "blocks"
    line.images.mkdir()
    for index, block in enumerate(blocks):
        cv2.imwrite(str(line.images / f"{index:02}.png"), block)
    table = {"mm_per_px": 0.5, "background": pellets.BELT_LEVEL, "report": "pellets.jsonl"}
    line.open_pseudo_terminal(), line.start(line.create_simulated_station(pellets=table))
    line.synchronize()
    line.trigger(5, polls_per_part=10)
    line.trigger(dropping_cameras=line.trigger_pipes, polls_per_part=20)
    line.trigger(5, polls_per_part=10)
    # The first block has no predecessor, and a lost block leaves both neighbors incomplete.
    assert get_good_bits(line.wait_for_part(10), 10) == [
        bool(bit) for bit in (0, 1, 1, 1, 0, 0, 0, 1, 1, 1)
    ]
    stop_and_get_counts(line.station)
    report = map(json.loads, (tmp_path / "pellets.jsonl").read_text().splitlines())
    rows = {row["block"]: row for row in report}
    assert (rows[6]["verdict"], rows[6]["start_mm"]) == ("not_inspected", 5 * ROWS * 0.5)
    along = [
        row["start_mm"] + entry["along_mm"] for row in rows.values() for entry in row["findings"]
    ]
    for pellet in (pellet for pellet in truth if pellet.block < 2):
        expected = ((pellet.block + 1) * ROWS + pellet.centre_xy[1]) * 0.5
        assert min(abs(mm - expected) for mm in along) < 1
