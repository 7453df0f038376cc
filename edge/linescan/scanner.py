"""The state that a line scan keeps across blocks: each is a part, and a defect may span two."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from edge.bundle.manifest import Manifest
from edge.cameras.protocol import CameraError, Frame
from edge.core.array_types import Image
from edge.core.class_rule import ClassRule
from edge.core.counters import subtract_modular
from edge.core.model_identity import ModelIdentity
from edge.core.part import StationResult
from edge.core.result import Reason, Verdict
from edge.regions.protocol import (
    DefectRegion,
    FrameContext,
    InspectRegions,
    MeasuredObject,
    MergedResult,
    Splitter,
    build_result,
)


class _PendingBlock(NamedTuple):
    trigger_count: int
    image: Image
    merged: MergedResult
    findings: Sequence[MeasuredObject]
    has_previous: bool
    classes: Sequence[ClassRule]
    model: ModelIdentity | None


class Scanner(ABC):
    """A block passes only if both of its edges were seen, so its result comes one frame later."""

    input_size_remedy: str  # for a bundle that was not validated on `get_input_wh`
    _splitter: Splitter

    def __init__(self, station: str, manifest: Manifest) -> None:
        self._station = station
        self._pending: _PendingBlock | None = None
        self.set_manifest(manifest)

    def set_manifest(self, manifest: Manifest) -> None:
        """Use another bundle from the next block on. The pending block and open defects stay."""
        self._classes = manifest.classes

    def scan(
        self, frame: Frame, inspect_regions: InspectRegions, model: ModelIdentity | None = None
    ) -> Iterator[tuple[Frame, StationResult]]:
        """Inspect `frame` with `model`, and yield it with the result of the block before it.

        After a gap in the trigger counts, the result of `flush` comes first. If `inspect_regions`
        raises, `frame` can be scanned again. Raises CameraError for an unusable block size.
        """
        pending, image = self._pending, frame.image
        if pending and subtract_modular(frame.trigger_count, pending.trigger_count) != 1:
            yield from self.flush(frame.triggered_at)
            pending = None
        if image is None:
            no_result = StationResult(self._station, None, frame.fault)
            yield frame, self._end_scan(pending) if pending else no_result
            return
        if pending and pending.image.shape != image.shape:
            raise CameraError(
                f"its blocks changed shape from {pending.image.shape} to {image.shape}; "
                "set `region` in [station.camera]"
            )
        if problem := self.find_block_problem((image.shape[1], len(image))):
            raise CameraError(problem)
        context = FrameContext(pending.image if pending else None, has_next=True)
        merged = inspect_regions(image, self._splitter, context)
        findings = self._collect_findings(merged, len(image))
        self._pending = _PendingBlock(
            frame.trigger_count, image, merged, findings, pending is not None, self._classes, model
        )
        no_result = StationResult(self._station, None, Reason.NO_FRAME)
        yield frame, self._complete_block(pending, merged.defects) if pending else no_result

    def flush(self, now: float) -> list[tuple[Frame, StationResult]]:
        """End the scan: return the pending block's result, if any, as if the next were lost."""
        if not (pending := self._pending):
            return []
        return [(Frame(pending.trigger_count + 1, now, None), self._end_scan(pending))]

    @abstractmethod
    def find_block_problem(self, block_wh: tuple[int, int]) -> str | None:
        """Describe why blocks of this size cannot be scanned, or return None."""

    @abstractmethod
    def get_input_wh(self, block_wh: tuple[int, int]) -> tuple[int, int]:
        """Return the size of the tiles or crops that are inspected in blocks of this size."""

    def _collect_findings(self, merged: MergedResult, row_count: int) -> Sequence[MeasuredObject]:
        return merged.objects

    def _close_open_findings(self) -> Sequence[MeasuredObject]:
        return ()

    def _end_scan(self, block: _PendingBlock) -> StationResult:
        self._pending = None
        findings = [*block.findings, *self._close_open_findings()]
        return self._complete_block(block._replace(findings=findings), None)

    def _complete_block(
        self, block: _PendingBlock, next_defects: Sequence[DefectRegion] | None
    ) -> StationResult:
        """`next_defects` are those of the next block, or None if that block was not inspected."""
        result, row_count = block.merged.result, len(block.image)
        if spanning := [d.shift_rows(row_count) for d in next_defects or () if d.box.top < 0]:
            defects = [*block.merged.defects, *spanning]
            result = build_result(block.image, defects, block.classes, [result])
        incomplete = StationResult(
            self._station, None, Reason.INCOMPLETE, block.image, None, block.model, block.findings
        )
        if result.verdict is Verdict.REJECT or (block.has_previous and next_defects is not None):
            return incomplete._replace(verdict=result.verdict, reason=result.reason, result=result)
        return incomplete
