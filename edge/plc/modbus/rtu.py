"""Modbus RTU framing and timing, without I/O."""

from edge.plc.modbus import pdu

MAX_FRAME_BYTES = 256
_CHARACTER_BITS = 11
_GLITCH_BYTES = 3  # an RS-485 driver can emit spurious bytes when it releases the bus


def _compute_crc_entry(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0xA001 if value & 1 else 0)
    return value


_CRC_TABLE = [_compute_crc_entry(value) for value in range(256)]


def compute_crc(data: bytes) -> int:
    """Return the CRC-16 of `data`, which is zero for a frame that ends in its correct CRC."""
    value = 0xFFFF
    for byte in data:
        value = (value >> 8) ^ _CRC_TABLE[(value ^ byte) & 0xFF]
    return value


def append_crc(body: bytes) -> bytes:
    """Return the frame for `body`, which is a slave address and a PDU."""
    return body + compute_crc(body).to_bytes(2, "little")


def compute_transmission_time_s(character_count: int, baud: int) -> float:
    """Return the time that `character_count` bytes take on the wire."""
    return character_count * _CHARACTER_BITS / baud


def compute_frame_gap_s(baud: int) -> float:
    """Return the silence between frames: 3.5 characters, and 1.75 ms above 19200 baud."""
    return max(3.5 * compute_transmission_time_s(1, baud), 0.00175)


class RtuSlave:
    """Delimits requests by length and CRC, since USB adapters do not preserve frame gaps.

    `local_echo` cannot be detected, because the response to function 6 equals its request.
    """

    def __init__(self, address: int, local_echo: bool = False) -> None:
        self._address = address
        self._local_echo = local_echo
        self._received = self._expected_echo = b""
        self.stray_bytes = 0  # noise, corrupt frames and other slaves' traffic

    def receive(self, data: bytes, registers: pdu.Registers) -> bytes:
        """Consume `data`. If it completes a request, return the response frame, else b""."""
        data = self._strip_echo(data)
        self.stray_bytes += len(data)
        self._received = (self._received + data)[-MAX_FRAME_BYTES - _GLITCH_BYTES :]
        if not (request := self._find_last_request()):
            return b""
        self._received = b""
        self.stray_bytes -= len(request)
        reply = append_crc(request[:1] + pdu.handle_request(request[1:-2], registers))
        self._expected_echo = reply if self._local_echo else b""
        return reply

    def _strip_echo(self, data: bytes) -> bytes:
        expected, self._expected_echo = self._expected_echo, b""
        if not expected.startswith(data[: len(expected)]):
            return data  # a corrupt echo fails the CRC check like any other noise
        self._expected_echo = expected[len(data) :]
        return data[len(expected) :]

    def _find_last_request(self) -> bytes | None:
        """Earlier requests have timed out, and the master would misattribute replies to them."""
        received, start = self._received, len(self._received) - 3
        while (start := received.rfind(self._address, 0, max(start, 0))) >= 0:
            tail = received[start:]
            if tail[1] in (pdu.READ_HOLDING, pdu.READ_INPUT, pdu.WRITE_REGISTER):
                length = 8
            elif tail[1] == pdu.WRITE_REGISTERS:
                length = 9 + (tail[6] if len(tail) > 6 else 0)
            elif start == 0 and 0 < tail[1] < pdu.EXCEPTION_FLAG:
                length = len(tail)  # an unknown function, so it must span the whole buffer
            else:
                continue
            if 0 <= len(tail) - length <= _GLITCH_BYTES and compute_crc(tail[:length]) == 0:
                return tail[:length]
        return None
