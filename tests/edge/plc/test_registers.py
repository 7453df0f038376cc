import pytest

from edge.plc import commands
from edge.plc.modbus.pdu import ExceptionCode, ModbusError
from edge.plc.modbus.registers import CommandAddress, RegisterMap, decode_snapshot, encode_command
from edge.plc.snapshot import Snapshot, StatusFlags, Totals

SNAPSHOT = Snapshot(
    StatusFlags.READY, 0, 2**31 - 1, 2**32 - 1, 2**255 + 1, 2**17, 77, Totals(10, 1, 2, 3, 4)
)._replace(lot=2**20, rejects_in_a_row=2**16, causes=tuple(range(32)))


class FakeHandler:
    def __init__(self, error=None):
        self.commands, self.error = [], error

    def execute(self, command):
        if self.error:
            raise self.error
        self.commands.append(command)

    def get_snapshot(self):
        return SNAPSHOT._replace(heartbeat=self.commands.count(commands.IssueHeartbeat()))


def test_read_returns_snapshot_with_new_heartbeat():
    words = RegisterMap(FakeHandler(), lambda: 9).read(0, 100)
    assert decode_snapshot(words) == SNAPSHOT._replace(heartbeat=1, stray_bytes=9)


def test_invalid_read_and_zero_reset_execute_no_command():
    registers = RegisterMap(handler := FakeHandler(), int)
    with pytest.raises(ModbusError, match="ILLEGAL_ADDRESS"):
        registers.read(98, 3)
    registers.write(CommandAddress.RESET, [0])
    assert not handler.commands


@pytest.mark.parametrize(
    ("address", "words", "command"),
    [
        (100, [1, 2, 3, 4], commands.Synchronize(0x1_0002, 0x3_0004)),
        (104, [7, 1, 2], commands.ReportCount(7, 0x1_0002)),
        (107, [5], commands.SelectRecipe(5)),
        (108, [1], commands.ResetAlarms()),
        (109, [1, 2], commands.SetLot(0x1_0002)),
    ],
)
def test_write_executes_documented_command(address, words, command):
    RegisterMap(handler := FakeHandler(), int).write(address, words)
    assert handler.commands == [command] and encode_command(command) == (address, words)


@pytest.mark.parametrize(
    ("error", "code"), [(commands.BusyError, 6), (commands.InvalidValueError, 3)]
)
def test_command_error_becomes_exception_code(error, code):
    with pytest.raises(ModbusError) as raised:
        RegisterMap(FakeHandler(error()), int).write(CommandAddress.RECIPE, [2])
    assert raised.value.code is ExceptionCode(code)
