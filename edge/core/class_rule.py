"""The role and thresholds of one class."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Role = Literal["defect", "good", "ignore"]
Score = Annotated[float, Meta(gt=0, le=1)]


class ClassRule(Struct, frozen=True):
    """A class's role, and the lowest scores that give a review and a reject verdict."""

    name: str
    role: Role = "defect"
    review_from: Score = 0.5
    reject_from: Score = 0.8
