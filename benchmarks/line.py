"""Runs the line runtime against `plc-sim`, with two simulated cameras and a 50x50 classifier.

The serial link is a pseudo-terminal, paced to 115200 baud. A tenth of the parts are bad, on one
side or on both.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray
from tabulate import tabulate

from calib.synthetic import pellets
from edge import Inspector, Verdict
from edge.backends.protocol import Network
from edge.inference.variant_selection import select_variant
from edge.io.images import encode_png

type Mask = NDArray[np.bool_]

MODEL = Path(__file__).parents[1] / "examples" / "pellets.onnx"
COMMANDS = Path(sys.executable).parent
CAMERAS = {"top": 0, "side": 3}  # station name to offset
DISTINCT_PARTS, BAD_PARTS = 1000, 100  # the sequence repeats
SETTLING_S = 1.0

LINE = """
deadline_ms = 50
parts_per_s = {rate}
gate_distance = 200
plc = {{ port = "port", baud = 115200, parity = "none", stop_bits = 2 }}
"""
RECORDS = 'records = { path = "records" }\n'
STATION = """
[[station]]
name = "{name}"
offset = {offset}
bundle = "bundle"
threads = 1
camera = {{ kind = "simulated", path = "{name}", wire = "{name}.wire" }}
"""


class Usage(NamedTuple):
    """One sample of the runtime's cumulative CPU time and resident memory."""

    time_s: float
    cpu_s: float
    memory_mb: float


def build_bundle(directory: Path) -> Path:
    """Simulate pellets in `directory`, build the example classifier, and return the bundle path."""
    data, bundle = directory / "pellets", directory / "bundle"
    simulate = ("simulate", "pellets", "-o", data, "--train", 600, "--val", 600, "--seed", 3)
    for arguments in (simulate, ("build", MODEL, "--data", data, "-o", bundle, "--batch", 8)):
        command = [str(word) for word in (COMMANDS / "flawgate", *arguments)]
        subprocess.run(command, check=True, capture_output=True)
    return bundle


def write_camera_frames(directory: Path, inspector: Inspector) -> tuple[Mask, Mask]:
    """Write each camera's frames. Return the masks of bad parts and of parts that pass."""
    rng = np.random.default_rng(0)
    bad_sides = np.zeros(DISTINCT_PARTS, int)  # one bit per camera
    bad_sides[rng.choice(DISTINCT_PARTS, BAD_PARTS, replace=False)] = rng.integers(1, 4, BAD_PARTS)
    passes = np.ones(DISTINCT_PARTS, bool)
    for side, name in enumerate(CAMERAS):
        (directory / name).mkdir()
        crops = [
            pellets.generate_pellet_crops([1000, side, spotted], spotted)
            for spotted in (False, True)
        ]
        for part, sides in enumerate(bad_sides):
            image = next(crops[sides >> side & 1])
            (directory / name / f"{part:04}.png").write_bytes(encode_png(image))
            passes[part] &= inspector.inspect(image).verdict is Verdict.PASS
    return bad_sides > 0, passes


def measure_network_ms(network: Network, rate: float) -> float:
    """Return the network's CPU time per part, paced at `rate` since idle time cools the caches."""
    seconds = []
    for _ in range(500):
        time.sleep(1 / rate)
        start = time.process_time()
        for _ in CAMERAS:
            network.run_scores()
        seconds.append(time.process_time() - start)
    return 1000 * statistics.mean(seconds)


@contextmanager
def start_edge_command(*arguments: object) -> Iterator[subprocess.Popen[str]]:
    """Run `flawgate-edge ARGUMENTS --json`, and kill it when the context exits."""
    command = [str(word) for word in (COMMANDS / "flawgate-edge", *arguments, "--json")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serve_review_ui(line: Path) -> Iterator[str]:
    """Start the review server on a free port, and yield the URL of its live view."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
    review = start_edge_command("review", line, "--port", address[1])
    with review as server, socket.socket() as probe:
        while server.poll() is None and probe.connect_ex(address):
            time.sleep(0.05)
        yield "http://{}:{}/live/now".format(*address)


def run_line(line: Path, part_count: int, poll_review: bool) -> tuple[Any, Any, list[Usage]]:
    """Return the PLC simulator's report, the runtime's counts, and its resource usage samples."""
    usage, alive, page_url = [], line.with_name("alive"), None
    with ExitStack() as stack:
        plc = stack.enter_context(start_edge_command("plc-sim", line, "--parts", part_count))
        while plc.poll() is None and not line.with_name("port").exists():
            time.sleep(0.05)
        runtime = stack.enter_context(start_edge_command("run", line, "--alive", alive))
        while runtime.poll() is None and not alive.exists():
            time.sleep(0.05)
        if poll_review:
            page_url = stack.enter_context(serve_review_ui(line))
        process = psutil.Process(runtime.pid)
        while True:
            try:
                plc_report = json.loads(plc.communicate(timeout=SETTLING_S)[0])
                break
            except subprocess.TimeoutExpired:
                cpu_s, memory = sum(process.cpu_times()[:2]), process.memory_info().rss
                usage.append(Usage(time.monotonic(), cpu_s, memory / 1e6))
                if page_url:  # at the refresh rate of the live view
                    urllib.request.urlopen(page_url).close()
        time.sleep(SETTLING_S)
        runtime.terminate()
        return plc_report, json.loads(runtime.communicate()[0]), usage


def measure_line(directory: Path, duration_s: float, rate: float, records: bool) -> dict[str, Any]:
    """Run the line for `duration_s` at `rate` parts per second, and return its figures."""
    with Inspector(build_bundle(directory), threads=1) as inspector:
        is_bad, passes = write_camera_frames(directory, inspector)
        selection = select_variant(inspector.bundle, inspector.backend, inspector.precision, 1)
    stations = (STATION.format(name=name, offset=offset) for name, offset in CAMERAS.items())
    line = directory / "line.toml"
    line.write_text(LINE.format(rate=rate) + RECORDS * records + "".join(stations))
    plc, counts, usage = run_line(line, round(duration_s * rate), poll_review=records)

    accepted = np.array(plc["gate"]) == "pass"
    is_bad, passes = (np.resize(cycle, len(accepted)) for cycle in (is_bad, passes))
    outcomes = sum(counts[name] for name in ("pass", "review", "reject", "not_inspected"))
    first, last = usage[len(usage) // 10], usage[-1]
    cpu_ms = 1000 * (last.cpu_s - first.cpu_s) / (last.time_s - first.time_s) / plc["parts_per_s"]
    network_ms = measure_network_ms(selection.runners[1].network, rate)
    return {
        "backend": counts["backend"],
        "parts": len(accepted),
        "parts_per_s": plc["parts_per_s"],
        "bad_parts": int(is_bad.sum()),
        "bad_passed": int((accepted & is_bad).sum()),
        "good_passed": round(float(accepted[~is_bad].mean()), 5),
        "false_good": int((accepted & ~passes).sum() + max(accepted.sum() - counts["pass"], 0)),
        "unaccounted": abs(plc["triggers"] - outcomes),
        "late": counts["reasons"]["late"],
        "p99_trigger_to_plc_ms": plc["p99_trigger_to_plc_ms"],
        "cpu_ms_per_part": round(cpu_ms, 3),
        "own_ms_per_part": round(cpu_ms - network_ms, 3),
        "memory_mb": round(last.memory_mb, 1),
        "memory_growth_mb": round(last.memory_mb - first.memory_mb, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="duration, at least 2")
    parser.add_argument("--rate", type=float, default=400, help="parts per second")
    parser.add_argument("--records", action="store_true", help="record, and poll the review UI")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        duration_s = max(arguments.seconds, 2)
        figures = measure_line(Path(directory), duration_s, arguments.rate, arguments.records)
    print(json.dumps(figures) if arguments.json else tabulate(figures.items()))


if __name__ == "__main__":
    main()
