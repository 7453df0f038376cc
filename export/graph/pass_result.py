"""The result and the error type of a graph pass."""

from msgspec import Struct


class PassResult(Struct, frozen=True):
    """What one rewrite did to one node. The field names are keys in `report.json`."""

    rewrite: str
    node: str
    changed: bool
    detail: str  # the change, or the reason why the node was skipped


class RewriteNotApplicableError(Exception):
    """A rewrite's precondition does not hold. The message states which."""
