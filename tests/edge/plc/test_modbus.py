import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.plc.modbus.rtu import RtuSlave, append_crc, compute_crc

READ = bytes.fromhex("01 03 00 00 00 02 C4 0B")
RESPONSE = append_crc(bytes.fromhex("01 03 04 00 00 00 01"))
WRITE = append_crc(bytes.fromhex("01 10 00 64 00 02 04 01 03 01 10"))


class FakeRegisters:
    written = None

    def read(self, address, count):
        return [value % 2**16 for value in range(address, address + count)]

    def write(self, address, values):
        self.written = (address, values)


class SlaveHarness:
    def __init__(self, local_echo=False):
        self.slave, self.registers = RtuSlave(1, local_echo), FakeRegisters()

    def receive(self, data):
        return self.slave.receive(data, self.registers)


def test_crc_matches_published_check_value():
    assert compute_crc(b"123456789") == 0x4B37


def test_request_split_into_single_bytes_is_answered():
    slave = SlaveHarness()
    replies = [slave.receive(bytes([byte])) for byte in WRITE]
    assert replies == [b""] * (len(WRITE) - 1) + [append_crc(WRITE[:6])]
    assert slave.registers.written == (100, (0x0103, 0x0110))


@given(st.binary(max_size=600), st.integers(0, len(READ) - 1))
def test_request_after_noise_is_answered(noise, split):
    slave = SlaveHarness()
    slave.receive(noise + READ[:split])
    assert slave.receive(READ[split:]) == RESPONSE


@pytest.mark.parametrize("request_bytes", [READ, WRITE])
def test_request_with_flipped_bit_is_ignored(request_bytes):
    for bit in range(8 * len(request_bytes)):
        corrupt = bytearray(request_bytes)
        corrupt[bit // 8] ^= 1 << bit % 8
        assert SlaveHarness().receive(bytes(corrupt)) == b""


@pytest.mark.parametrize("address", [0, 2])
def test_broadcast_and_other_slaves_traffic_is_ignored(address):
    slave = SlaveHarness()
    assert not any(
        slave.receive(append_crc(bytes([address]) + f[1:-2])) for f in (READ, RESPONSE, WRITE)
    )
    assert slave.receive(READ) == RESPONSE


def test_only_newest_queued_request_is_answered():
    slave = SlaveHarness()
    assert (slave.receive(WRITE + READ), slave.receive(b"\0")) == (RESPONSE, b"")


@pytest.mark.parametrize(
    ("request_hex", "reply_hex"),
    [
        ("01 05 00 00 FF 00", "01 85 01"),
        ("01 03 00 00 00 00", "01 83 03"),
        ("01 04 00 00 00 7E", "01 84 03"),
        ("01 10 00 00 00 02 02 00 00", "01 90 03"),
    ],
)
def test_invalid_request_gets_exception_response(request_hex, reply_hex):
    reply = SlaveHarness().receive(append_crc(bytes.fromhex(request_hex)))
    assert reply == append_crc(bytes.fromhex(reply_hex))


def test_request_followed_by_other_traffic_is_ignored():
    assert SlaveHarness().receive(READ + append_crc(b"\2" + READ[1:-2])) == b""
    assert SlaveHarness().receive(READ + b"\0") == RESPONSE  # a driver's glitch is no new frame


@pytest.mark.parametrize("chunk_size", [1, 3, 8, 99])
def test_local_echo_is_ignored_but_repeated_write_is_answered(chunk_size):
    write_one = append_crc(bytes.fromhex("01 06 00 6C 00 01"))
    slave = SlaveHarness(local_echo=True)
    for _ in range(2):
        assert slave.receive(write_one) == write_one
        assert not any(
            slave.receive(write_one[index : index + chunk_size])
            for index in range(0, 8, chunk_size)
        )
    assert slave.receive(READ) == RESPONSE
    assert slave.receive(RESPONSE[:4] + b"?" + READ) == RESPONSE  # a corrupt echo
    assert slave.receive(RESPONSE + READ) == RESPONSE


def test_fuzzed_stream_gets_replies_only_to_valid_frames():
    """The input is corrupt requests, other slaves' replies and noise, split at random."""
    rng, slave, replies = random.Random(0), SlaveHarness(), 0
    for _ in range(30_000):
        frame = bytearray(rng.choice([READ, WRITE, append_crc(b"\2\3\x28" + b"\0\1\1\3" * 10)]))
        for _ in range(rng.randrange(4)):
            index = rng.randrange(len(frame))
            frame[index : index + rng.randrange(2)] = rng.randbytes(rng.randrange(3))
        # Padding, so that the end of one frame cannot complete the start of the next.
        slave.receive(b"\xff" * 4)
        split = rng.randrange(len(frame) + 1)
        if reply := slave.receive(bytes(frame[:split])) + slave.receive(bytes(frame[split:])):
            replies += 1
            assert compute_crc(reply) == 0 and (READ in frame or WRITE in frame)
    assert replies > 5000


@given(st.integers(0, 255), st.binary(max_size=250))
def test_arbitrary_frame_with_valid_crc_raises_nothing(function, fields):
    reply = SlaveHarness().receive(append_crc(bytes([1, function]) + fields))
    assert not reply or compute_crc(reply) == 0
