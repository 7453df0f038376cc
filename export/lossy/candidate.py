"""What each lossy optimization proposes to the search."""

from typing import NamedTuple

from export.model.prepare_model import PreparedModel


class Candidate(NamedTuple):
    """An optimized model, and the report's description of the change."""

    model: PreparedModel
    description: str
