"""The model that inspected a frame, as an immutable value."""

from typing import NamedTuple

from edge.core.class_rule import ClassRule


class ModelIdentity(NamedTuple):
    """Identifies a bundle, the engine that ran it and its active thresholds."""

    bundle: str  # SHA-256
    engine: str  # SHA-256
    backend: str  # with the variant, as in "tensorrt int8-fp16"
    name: str
    family: str  # of the head
    input_width: int  # before any input crop
    input_height: int
    classes: tuple[ClassRule, ...]

    @property
    def class_names(self) -> list[str]:
        return [rule.name for rule in self.classes]

    @property
    def is_classifier(self) -> bool:
        """Whether the class scores are mutually exclusive."""
        return self.family == "classifier"
