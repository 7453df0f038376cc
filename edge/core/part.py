"""A part's final verdict, and the result of each station."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from edge.core.array_types import Image
from edge.core.model_identity import ModelIdentity
from edge.core.result import Reason, Result, Verdict


class StationResult(NamedTuple):
    """The outcome of one part at one station."""

    station: str
    verdict: Verdict | None  # None if the station did not inspect the part
    reason: Reason
    image: Image | None = None  # never modified again, so a consumer need not copy it
    result: Result | None = None
    model: ModelIdentity | None = None  # the model and thresholds that produced `result`
    findings: Sequence[Struct] = ()  # the defects or pellets of a line-scan block


class Part(NamedTuple):
    """The final verdict of a part, as reported to the PLC."""

    part_id: int  # the PLC's trigger count, which wraps around and may restart
    verdict: Verdict | None  # None if the part was not inspected
    reason: Reason
    latency_s: float | None  # from trigger to verdict, at the slowest station
    station_results: Sequence[StationResult]  # one per station
