"""`store.json`, an update store's only mutable file. Replacing it switches the bundle."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from edge.core.errors import InputError

STATE_FILE, BUNDLES_DIRECTORY = "store.json", "bundles"

BundleHash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]  # also its directory's name


class StoreChange(Struct, frozen=True):
    """Who switched the bundle, for what reason, and when."""

    user: str
    reason: str = field(name="why")
    at: str  # UTC, ISO 8601


class StoreState(Struct, frozen=True):
    """The content of `store.json`."""

    current: BundleHash
    change: StoreChange  # the change that made it current
    previous: tuple[BundleHash, ...] = field(default=(), name="earlier")  # oldest first
    # Until the probation period ends, a failure restores the previous bundle.
    on_probation: bool = field(default=False, name="on_trial")
    # The runs that started during the probation period and have not stopped cleanly.
    probation_runs: tuple[str, ...] = field(default=(), name="trial_runs")
    failed: BundleHash | None = None  # rolled back by a station since the last command


def is_store(directory: Path) -> bool:
    """Return whether `directory` is an update store, as opposed to a plain bundle."""
    return (directory / STATE_FILE).exists()


def read_state(store: Path) -> StoreState:
    """Read the state of `store`. Raises InputError if it is corrupt."""
    try:
        return msgspec.json.decode((store / STATE_FILE).read_bytes(), type=StoreState)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{store / STATE_FILE}: {error}; it is damaged, so run `flawgate-edge update` again"
        ) from error


def resolve_active_bundle(directory: Path) -> Path:
    """Return the directory of a store's current bundle, or `directory` if it is not a store."""
    return (
        directory / BUNDLES_DIRECTORY / read_state(directory).current
        if is_store(directory)
        else directory
    )
