"""Helpers that reach flawgate only through its commands, files, HTTP and Modbus."""

import json
import os
import re
import select
import shlex
import signal
import socket
import struct
import subprocess
import sys
import tarfile
import time
import tty
import urllib.error
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from html.parser import HTMLParser
from pathlib import Path

import pytest
from pymodbus.framer import FramerRTU

FIXTURES = Path(__file__).parent / "fixtures"
BIN_DIRECTORY = Path(sys.executable).parent
TIMEOUT_S = 180
USER, PASSWORD = "operator", "pässword of the fixture"
# Of `frames/`, in name order, under each stored bundle's own thresholds.
FRAME_VERDICTS = ["pass", "reject", "pass", "review", "reject", "reject", "pass", "review"]
DISTILLED_TRAINING = shlex.split(
    "train distilled --data classes --good good --teachers --width 0.05 --size 32 --epochs 3"
)
# Objects whose keys are file, layer or class names, or prose.
_DATA_KEYED = {"sha256", "float_layers", "calibration_images", "left_out"}


@pytest.fixture(scope="session")
def stored_fixtures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("releases")
    with tarfile.open(FIXTURES / "releases.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def workspace(stored_fixtures, tmp_path, monkeypatch):
    """A copy of the stored fixtures, as the working directory. Datasets are linked, read-only."""
    dataset_names = ("boxes", "classes")
    for path in stored_fixtures.iterdir():
        if path.name in dataset_names:
            (tmp_path / path.name).symlink_to(path)
        else:
            path.copy_into(tmp_path)
    monkeypatch.chdir(tmp_path)


def run_command(program, *arguments, exit_codes=(0,), **options):
    command = [BIN_DIRECTORY / program, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, **options)
    assert process.returncode in exit_codes, process.stdout + process.stderr
    return process


def run_edge(*arguments, **options):
    return json.loads(run_command("flawgate-edge", *arguments, "--json", **options).stdout)


def run_toolchain(*arguments, **options):
    return json.loads(run_command("flawgate", *arguments, "--json", **options).stdout)


@contextmanager
def start_command(program, *arguments):
    command = [BIN_DIRECTORY / program, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def stop_command(process):
    """Send SIGTERM, and return the JSON that the process prints."""
    process.send_signal(signal.SIGTERM)
    output, _ = process.communicate(timeout=TIMEOUT_S)
    assert process.returncode == 0
    return json.loads(output)


def wait_until(predicate, process):
    """Return the first true value of `predicate()`. Fails if `process` exits first."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := predicate()):
        assert process.poll() is None, f"{process.args} exited with {process.returncode}"
        assert time.monotonic() < deadline, f"{predicate} was false for {TIMEOUT_S} s"
        time.sleep(0.02)
    return value


def describe_new_checkpoints(dataset_directory):
    script_path = Path(__file__).with_name("describe_checkpoints.py")
    return json.loads(run_command("python", script_path, dataset_directory).stdout)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def list_key_paths(value, path=""):
    """Yield `key.key[].key:type` for each scalar, and the bare path for each key."""
    if isinstance(value, dict):
        for key, child in value.items():
            child_path = f"{path}.{key}" if path else key
            yield child_path
            if key not in _DATA_KEYED:
                yield from list_key_paths(child, child_path)
    elif isinstance(value, list):
        for child in value:
            yield from list_key_paths(child, f"{path}[]")
    elif value is not None:
        yield f"{path}:{ {str: 'string', bool: 'boolean'}.get(type(value), 'number') }"


def assert_json_keys(name, document):
    """`document` must have each key path that `json_keys.json` lists under `name`."""
    expected_paths = read_json(FIXTURES / "json_keys.json")[name]
    assert set(expected_paths) - set(list_key_paths(document)) == set()


def assert_contains(actual, expected, tolerance=0.0, path="$"):
    """Compare JSON values recursively. Objects in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=tolerance), path
    else:
        assert actual == expected, path


class Plc:
    """A Modbus RTU master on a pseudo-terminal, which follows docs/plc.md."""

    def __init__(self, descriptor, station_process, wires, slave_address):
        self.process, self.trigger_count = station_process, 0
        self._descriptor, self._wires, self._slave_address = descriptor, wires, slave_address

    def send_request(self, request):
        """Return the response PDU. Repeats `request` until the station answers."""
        frame = bytes([self._slave_address]) + request
        frame += FramerRTU.compute_CRC(frame).to_bytes(2, "big")

        def exchange_frames():
            os.write(self._descriptor, frame)
            response = b""
            while select.select([self._descriptor], [], [], 0.5)[0]:
                response += os.read(self._descriptor, 512)
                crc = FramerRTU.compute_CRC(response[:-2]).to_bytes(2, "big")
                if len(response) >= 5 and response[-2:] == crc:
                    return response[1:-2]
            return None

        while select.select([self._descriptor], [], [], 0)[0]:  # responses that came too late
            os.read(self._descriptor, 512)
        return wait_until(exchange_frames, self.process)

    def read_registers(self, address=0, count=100, function=3):
        response = self.send_request(struct.pack(">BHH", function, address, count))
        assert response[:2] == bytes([function, 2 * count])
        return list(struct.unpack(f">{count}H", response[2:]))

    def write_registers(self, address, *words):
        """Return the Modbus exception code, or 0."""
        count = len(words)
        request = struct.pack(f">BHHB{count}H", 16, address, count, 2 * count, *words)
        response = self.send_request(request)
        return response[1] if response[0] & 0x80 else 0

    def wait_for_registers(self, predicate):
        """Scan and report until `predicate(registers)` is true, and return those registers."""

        def scan_once():
            registers = self.read_registers()
            self.write_registers(104, registers[2], *divmod(self.trigger_count, 2**16))
            return predicate(registers) and registers

        return wait_until(scan_once, self.process)

    def wait_until_ready(self):
        return self.wait_for_registers(lambda registers: registers[1] & 0b100_0001 == 1)

    def synchronise(self, trigger_count=0):
        token = self.wait_until_ready()[40:42]
        self.trigger_count = trigger_count
        assert self.write_registers(100, *token, *divmod(trigger_count, 2**16)) == 0
        return self.wait_for_registers(lambda registers: registers[4:6] == token)

    def feed_parts(self, part_count, verdict_lag=0):
        """Trigger images 0 to `part_count` - 1, each after the previous part's verdict."""
        first_id = self.trigger_count + 1
        for index in range(part_count):
            self.trigger_count += 1
            # Time, the camera's trigger counter, image index, the count's lowest bit, exposed.
            fields = (time.monotonic(), index + 1, index, self.trigger_count & 1, True)
            for wire in self._wires:
                with Path(wire).open("wb", buffering=0) as pipe:
                    pipe.write(struct.pack("<dIqB?", *fields))
            newest_id = max(self.trigger_count - verdict_lag, first_id - 1)
            words = list(divmod(newest_id, 2**16))
            registers = self.wait_for_registers(lambda read, words=words: read[6:8] == words)
        return registers


@contextmanager
def start_station(line_path, *arguments, wires=("top.wire",), slave_address=1):
    """Run `line_path`, whose `[plc] port` is `plc-port`, and yield the PLC on that port."""
    with ExitStack() as stack:
        master, slave = os.openpty()
        for descriptor in (master, slave):
            stack.callback(os.close, descriptor)
        tty.setraw(slave)
        Path("plc-port").symlink_to(os.ttyname(slave))
        stack.callback(Path("plc-port").unlink)
        command = start_command("flawgate-edge", "run", line_path, "--json", *arguments)
        yield Plc(master, stack.enter_context(command), wires, slave_address)


class _HiddenInputs(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.values = {}
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "input" and attributes.get("type") == "hidden":
            self.values[attributes["name"]] = attributes.get("value", "")


class ReviewClient:
    """An HTTP client with cookies. Forms are posted with their hidden inputs, as in a browser."""

    def __init__(self, port):
        self._origin = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )

    def request(self, path, body=None, headers=None):
        """Return the response after redirects, with its content as `body`."""
        request = urllib.request.Request(self._origin + path, body, headers or {})
        try:
            response = self._opener.open(request, timeout=TIMEOUT_S)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            response.body = response.read()
        return response

    def read_hidden_inputs(self, path):
        return _HiddenInputs(self.request(path).body.decode()).values

    def submit_form(self, path, **fields):
        body = urllib.parse.urlencode(self.read_hidden_inputs(path) | fields).encode()
        return self.request(path, body)

    def sign_in(self, password=PASSWORD):
        return self.submit_form("/sign-in", name=USER, password=password)

    def read_metrics(self):
        """Return each sample's value by its name and labels, and each family's type by name."""
        text = self.request("/metrics").body.decode()
        samples = re.findall(r"^(flawgate_.*) (\S+)$", text, re.MULTILINE)
        types = re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE)
        return {name: float(value) for name, value in samples}, dict(types)


@contextmanager
def start_review_server(line_path, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as reservation:
        port = reservation.getsockname()[1]

    def is_listening():
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    with start_command("flawgate-edge", "review", line_path, "--port", port, *arguments) as process:
        wait_until(is_listening, process)
        yield ReviewClient(port)
