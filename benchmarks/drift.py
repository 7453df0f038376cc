"""Measures when a fading lamp raises the drift warning, and whether a steady line raises it."""

import argparse
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from tabulate import tabulate

from calib.synthetic.paint import SENSOR_NOISE_LEVELS
from calib.synthetic.tablets import CLASS_NAMES, render_tablet
from edge import Inspector, Verdict
from edge.cli.parser import print_json
from edge.core.array_types import Image
from edge.inference.drift import DriftMonitor

FADE_PER_MINUTE = 0.01
PARTS_PER_MINUTE = 1000
DEFECT_RATE = 0.02
SCORED_TABLETS = 500  # good and defective each, per evaluated minute
SCORED_MINUTES = (0, 20, 30, 40, 50, 60, 70)


def tablets(defect_rate: float, seed: int) -> Iterator[Image]:
    """Yield unique simulated tablets indefinitely, of which `defect_rate` are defective."""
    rng = np.random.default_rng([2027, seed])
    while True:
        class_ids = [int(rng.integers(len(CLASS_NAMES)))] * (rng.random() < defect_rate)
        yield render_tablet(rng, (256, 256), class_ids).image


def faded(frame: Image, minute: float) -> Image:
    """Return `frame` as lit at `minute`. Noise is added, since sensor noise does not fade."""
    gain = 1 - FADE_PER_MINUTE * minute
    noise = np.empty(frame.shape, np.float32)
    cv2.randn(noise, np.zeros(3), np.full(3, SENSOR_NOISE_LEVELS * math.sqrt(1 - gain**2)))
    return cv2.addWeighted(frame, gain, noise, 1, 0, dtype=cv2.CV_8U)


def find_first_warning(inspector: Inspector) -> tuple[float | None, list[str]]:
    """Return the minute of the first drift warning and its messages, or (None, [])."""
    drift = DriftMonitor(inspector.bundle.manifest)
    last_part = SCORED_MINUTES[-1] * PARTS_PER_MINUTE
    for part, frame in enumerate(islice(tablets(DEFECT_RATE, seed=0), last_part), 1):
        drift.observe(inspector.inspect(faded(frame, part / PARTS_PER_MINUTE)))
        if drift.messages:
            return part / PARTS_PER_MINUTE, drift.messages
    return None, []


def accuracy(
    inspector: Inspector, good: Sequence[Image], defective: Sequence[Image], minute: float
) -> dict[str, float]:
    """Return recall and false-reject rate. Recall excludes rejections for a dark frame."""
    policy = inspector.bundle.manifest.create_verdict_policy()
    good_results, defective_results = (
        [inspector.inspect(faded(frame, minute)) for frame in frames]
        for frames in (good, defective)
    )
    detected_count = sum(
        policy.decide_verdict(r.class_scores).verdict is not Verdict.PASS for r in defective_results
    )
    return {
        "minute": minute,
        "recall": detected_count / len(defective),
        "good_parts_held": sum(r.verdict is not Verdict.PASS for r in good_results) / len(good),
    }


def count_steady_warnings(inspector: Inspector, part_count: int) -> int:
    """Return how many of `part_count` parts were inspected with a warning active."""
    drift, warning_count = DriftMonitor(inspector.bundle.manifest), 0
    for frame in islice(tablets(DEFECT_RATE, seed=1), part_count):
        drift.observe(inspector.inspect(frame))
        warning_count += bool(drift.messages)
    return warning_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a bundle of the demo's model")
    parser.add_argument("--steady-parts", type=int, default=100_000, metavar="N")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    good, defective = (list(islice(tablets(rate, 2 + rate), SCORED_TABLETS)) for rate in (0, 1))
    with Inspector(arguments.bundle) as inspector:
        minute, messages = find_first_warning(inspector)
        minutes = sorted({*SCORED_MINUTES, minute or 0})
        table = [accuracy(inspector, good, defective, at) for at in minutes]
        warning_count = count_steady_warnings(inspector, arguments.steady_parts)
    if arguments.json:
        steady = {"steady_parts": arguments.steady_parts, "steady_warnings": warning_count}
        print_json(steady | {"warned_at_minute": minute, "warnings": messages, "fading": table})
    else:
        print(f"Steady: a warning was active for {warning_count} of {arguments.steady_parts} parts")
        print(f"Fading: {'; '.join(messages)}, at minute {minute}" if minute else "Fading: missed")
        print(tabulate(table, "keys"))


if __name__ == "__main__":
    main()
