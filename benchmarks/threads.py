"""Compares the runtime's three threads with a single loop, decoding each frame from a file.

The loop only decodes and inspects. The runtime also serves a PLC, and is overloaded.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import cv2
from line import start_edge_command
from tabulate import tabulate

from edge import Inspector
from edge.io.images import find_images, read_image
from edge.simulation.modbus_master import ModbusMaster
from edge.simulation.plc_logic import Plc
from edge.simulation.simulator import Simulator, open_pseudo_terminal

FRAME_COUNT = 100
LINE = """
deadline_ms = 60000
plc = {{ port = "port", parity = "none", stop_bits = 2 }}
[[station]]
bundle = "bundle"
threads = 1
camera = {{ kind = "replay", path = "frames", parts_per_s = {rate}, loop = true }}
"""


def measure_loop(directory: Path, duration_s: float) -> float:
    """Return the frames per second of a decode-and-inspect loop."""
    paths = find_images([directory / "frames"])
    inspector = Inspector(directory / "bundle", threads=1)
    count, start = 0, time.monotonic()
    while time.monotonic() - start < duration_s:
        # Referenced until the next read, or malloc unmaps its pages, which costs 2 ms per frame.
        frame = read_image(paths[count % len(paths)])
        inspector.inspect(frame)
        count += 1
    return count / (time.monotonic() - start)


def measure_runtime(directory: Path, duration_s: float, rate: float) -> float:
    """Return the frames per second that the runtime inspects when triggered at `rate`."""
    (directory / "line.toml").write_text(LINE.format(rate=rate))
    runtime = start_edge_command("run", directory / "line.toml")
    with open_pseudo_terminal(directory / "port") as port, runtime:
        plc, samples = Simulator(ModbusMaster(port, baud=115200), Plc(gate_distance=1)), []
        for until_s in (2, 2 + duration_s):
            snapshot = plc.feed(round(until_s * rate), rate).last_snapshot
            assert snapshot
            inspected_count = snapshot.totals.triggers - snapshot.totals.not_inspected
            samples.append((time.monotonic(), inspected_count))
    (start, before), (end, after) = samples
    return (after - before) / (end - start)


def measure_interleaved(directory: Path, duration_s: float, round_count: int) -> dict[str, float]:
    """Interleave the two measurements, so that background load affects both equally."""
    loop_rates, runtime_rates = [], []
    for _ in range(round_count):
        loop_rates.append(measure_loop(directory, duration_s))
        runtime_rates.append(measure_runtime(directory, duration_s, 2.5 * loop_rates[-1]))
    loop_rate, runtime_rate = statistics.mean(loop_rates), statistics.mean(runtime_rates)
    return {"one_loop": loop_rate, "station": runtime_rate, "ratio": runtime_rate / loop_rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--seconds", type=float, default=3, help="duration of each run")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--json", action="store_true")
    arguments, rows = parser.parse_args(), []
    cv2.setNumThreads(1)
    for suffix in (".jpg", ".png"):
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch)
            (directory / "bundle").symlink_to(arguments.bundle.resolve())
            (directory / "frames").mkdir()
            for index, path in enumerate(find_images([arguments.images])[:FRAME_COUNT]):
                cv2.imwrite(str(directory / "frames" / f"{index}{suffix}"), read_image(path))
            rates = measure_interleaved(directory, arguments.seconds, arguments.rounds)
            rows.append({"files": suffix, **rates})
    print(json.dumps(rows) if arguments.json else tabulate(rows, "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
