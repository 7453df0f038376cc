"""Writes a line scan's findings by position, as one line of JSON per block."""

import logging
from collections.abc import Sequence
from logging.handlers import RotatingFileHandler
from pathlib import Path

import msgspec
from msgspec import Struct

from edge.core.counters import ID_MODULUS, subtract_modular
from edge.core.part import StationResult
from edge.core.result import Reason, Verdict
from edge.plc.snapshot import WINDOW_PARTS

MAX_FILE_BYTES, BACKUP_FILE_COUNT = 100_000_000, 9


class ScanReport:
    """A rotating report file, in which positions are scaled by `mm_per_px`.

    Verdicts come from the tracker, which drops a result that is late or unsynchronized. Findings
    therefore also come directly from the scanner, and are written in either case.
    """

    def __init__(self, path: Path, mm_per_px: float) -> None:
        self._mm_per_px = mm_per_px
        self._file = RotatingFileHandler(
            path, maxBytes=MAX_FILE_BYTES, backupCount=BACKUP_FILE_COUNT, encoding="utf-8"
        )
        self._block_mm: float | None = None
        self._pending: dict[int, Sequence[Struct]] = {}  # by block ID
        self._id_offset: int | None = None  # a result's block ID minus its frame's trigger count
        self._trigger_count = self._written_id = 0

    def synchronize(self, trigger_count: int, block_id: int) -> None:
        """From now on, a frame with `trigger_count` + n brings the result of `block_id` + n."""
        self._flush(0)
        self._id_offset = block_id - trigger_count
        self._trigger_count, self._written_id = trigger_count, block_id

    def add_findings(self, trigger_count: int, result: StationResult, reason: Reason) -> None:
        """Queue a scanner's findings. If their block is written, add a line with `reason`."""
        if subtract_modular(trigger_count, self._trigger_count) < 0:
            self._id_offset = None  # the camera's counter was reset
        self._trigger_count = trigger_count
        if result.image is not None:
            self._block_mm = len(result.image) * self._mm_per_px
        if not result.findings or self._id_offset is None:
            return
        block_id = (trigger_count + self._id_offset) % ID_MODULUS
        if subtract_modular(block_id, self._written_id) <= 0:
            self._write_line(block_id, None, reason, result.findings)
        else:
            self._pending[block_id] = result.findings
            self._flush(WINDOW_PARTS)

    def write(self, block_id: int, result: StationResult) -> None:
        """Write the tracker's `result` for `block_id`, unless it is a pass with no findings."""
        self._written_id = block_id
        findings = self._pending.pop(block_id, result.findings)
        if findings or result.verdict is not Verdict.PASS:
            self._write_line(block_id, result.verdict, result.reason, findings)

    def close(self) -> None:
        """Write the pending findings as not inspected, and close the file."""
        self._flush(0)
        self._file.close()

    def _flush(self, max_pending: int) -> None:
        while len(self._pending) > max_pending:
            block_id = next(iter(self._pending))
            self._write_line(block_id, None, Reason.UNSYNCHRONISED, self._pending.pop(block_id))

    def _write_line(
        self, block_id: int, verdict: Verdict | None, reason: Reason, findings: Sequence[Struct]
    ) -> None:
        line = {
            "block": block_id,
            "start_mm": self._block_mm and (block_id - 1) * self._block_mm,
            "verdict": verdict or "not_inspected",
            "reason": reason,
            "findings": findings,
        }
        self._file.emit(logging.makeLogRecord({"msg": msgspec.json.encode(line).decode()}))
