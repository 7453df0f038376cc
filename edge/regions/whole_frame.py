"""The splitter of an area-scan camera, whose frame is the model's input."""

from collections.abc import Sequence

from edge.core.array_types import Image
from edge.core.result import Result
from edge.regions.protocol import Box, FrameContext, MergedResult, Region, Split, Splitter


class WholeFrameSplitter(Splitter):
    """Gives one region, and its result unchanged."""

    def split(self, frame: Image, context: FrameContext) -> Split:
        return Split(frame, [Region(frame, Box.from_image(frame))], frame)

    def merge(self, split: Split, results: Sequence[Result]) -> MergedResult:
        return MergedResult(results[0])

    def crop_region(self, frame: Image, box: Box) -> Region:
        return Region(frame, Box.from_image(frame))
