"""A directory of immutable bundles, one of them current. An interrupted step corrupts none."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edge.bundle.directory import MANIFEST, Bundle
from edge.bundle.manifest import Manifest, decode_manifest
from edge.bundle.product import list_product_differences
from edge.bundle.store_state import (
    BUNDLES_DIRECTORY,
    STATE_FILE,
    StoreChange,
    StoreState,
    is_store,
    read_state,
)
from edge.core.errors import InputError
from edge.io.atomic import lock_directory, write_file

MAX_PREVIOUS_BUNDLES = 5
STATION_USER = "station"  # the user that an automatic rollback records

ValidateBundle = Callable[[Path], None]  # builds a bundle's engines and validates them, or raises
BeforeSwitch = Callable[[str | None, Bundle], None]  # takes the current hash and the new bundle


def _create_change(user: str, reason: str) -> StoreChange:
    return StoreChange(user, reason, datetime.now(timezone.utc).isoformat(timespec="seconds"))


class BundleStore:
    """Installs and rolls back the bundles in `directory`.

    A command locks `bundles/` throughout its switch; every writer briefly locks the state.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_state(self) -> StoreState:
        """Read the state. Raises InputError if it is missing or corrupt."""
        if not is_store(self.directory):
            raise InputError(
                f"{self.directory}: has had no update; `flawgate-edge update` makes one"
            )
        return read_state(self.directory)

    def get_bundle_path(self, sha256: str) -> Path:
        return self.directory / BUNDLES_DIRECTORY / sha256

    def update(
        self,
        source: Path,
        validate: ValidateBundle,
        user: str,
        reason: str,
        *,
        allow_product_change: bool = False,
        before_switch: BeforeSwitch = lambda *_: None,
    ) -> StoreState:
        """Copy the bundle at `source` into the store and make it current, on probation.

        Nothing changes if `validate` raises, or if the bundle is for another product without
        `allow_product_change` (InputError). `before_switch` runs under the lock.
        """
        bundle = Bundle.open(source)
        self._check_directory()
        self._check_product(bundle, allow_product_change)  # before a build that takes minutes
        validate(bundle.directory)
        with lock_directory(self.directory / BUNDLES_DIRECTORY):
            is_new_product = self._check_product(bundle, allow_product_change)
            before_switch(self._find_current_bundle()[0], bundle)
            self._add_bundle(bundle)
            with lock_directory(self.directory):
                state = StoreState(bundle.sha256, _create_change(user, reason))
                if old := self._read_valid_state():
                    history = (*old.previous, old.current)
                    previous = tuple(sha256 for sha256 in history if sha256 != state.current)
                    is_unproven = old.on_probation or old.current != state.current
                    # A station must never roll back automatically to another product's bundle.
                    state = replace(
                        state,
                        previous=previous[-MAX_PREVIOUS_BUNDLES:],
                        on_probation=is_unproven and not is_new_product,
                    )
                self._write_state(state)
            if old:  # without a readable state, no bundle is known to be obsolete
                self._prune_bundles({state.current, *state.previous})
        return state

    def roll_back(
        self,
        validate: ValidateBundle,
        user: str,
        reason: str,
        *,
        allow_product_change: bool = False,
        before_switch: BeforeSwitch = lambda *_: None,
    ) -> StoreState:
        """Make the newest previous bundle current. The parameters are those of `update`."""
        self.get_state()  # raises before the lock creates a directory that is not a store
        with lock_directory(self.directory / BUNDLES_DIRECTORY):
            previous = self.get_state().previous
            if not previous:
                raise InputError(
                    f"{self.directory}: has no earlier bundle; "
                    "install one with `flawgate-edge update`"
                )
            bundle = Bundle.open(self.get_bundle_path(previous[-1]))
            self._check_product(bundle, allow_product_change)
            validate(bundle.directory)
            before_switch(self.get_state().current, bundle)
            state = StoreState(previous[-1], _create_change(user, reason), previous[:-1])
            with lock_directory(self.directory):
                self._write_state(state)
        return state

    def roll_back_failed_bundle(self, failed: str, fallback: str, cause: str) -> None:
        """Switch from hash `failed` to `fallback`, unless a command has switched meanwhile."""

        def roll_back(state: StoreState) -> StoreState:
            if not self.get_bundle_path(fallback).is_dir():
                return state
            index = state.previous.index(fallback) if fallback in state.previous else None
            change = _create_change(STATION_USER, f"bundle {failed[:12]} failed: {cause}")
            return StoreState(fallback, change, state.previous[:index], failed=failed)

        self.update_state(failed, roll_back)

    def update_state(self, sha256: str, transform: Callable[[StoreState], StoreState]) -> None:
        """Apply `transform` to the state under the lock, if bundle `sha256` is still current."""
        with lock_directory(self.directory):
            state = self.get_state()
            if state.current == sha256 and (new := transform(state)) != state:
                self._write_state(new)

    def _write_state(self, state: StoreState) -> None:
        write_file(self.directory / STATE_FILE, msgspec.json.format(msgspec.json.encode(state)))

    def _read_valid_state(self) -> StoreState | None:
        with suppress(InputError):
            return self.get_state()
        return None

    def _find_current_bundle(self) -> tuple[str, Manifest] | tuple[None, None]:
        """Return its hash and manifest or, if the store is damaged, the newest readable ones."""
        if state := self._read_valid_state():
            paths = list(map(self.get_bundle_path, (*state.previous, state.current)))
        elif is_store(self.directory):
            paths = sorted(
                self.directory.glob(f"{BUNDLES_DIRECTORY}/[!.]*"),
                key=lambda path: path.stat().st_mtime_ns,
            )
        else:  # an interrupted first update leaves a bundle, but no state file
            paths = []
        for path in reversed(paths):
            with suppress(OSError, ValueError, msgspec.DecodeError):
                return path.name, decode_manifest((path / MANIFEST).read_bytes())
        return None, None

    def _check_product(self, bundle: Bundle, allow_product_change: bool) -> bool:
        """Return whether `bundle` is for another product, or raise InputError if not allowed."""
        _, current = self._find_current_bundle()
        differences = list_product_differences(current, bundle.manifest) if current else []
        if differences and not allow_product_change:
            raise InputError(
                f"{bundle.directory}: is for another product than the bundle in use "
                f"({'; '.join(differences)}); check the bundle, --station and --recipe, or give "
                "--allow-product-change"
            )
        return bool(differences)

    def _check_directory(self) -> None:
        if (self.directory / MANIFEST).exists():
            raise InputError(
                f"{self.directory}: is a plain bundle, which cannot change under a station; point "
                "`bundle` in line.toml at a new directory, and update that"
            )
        if self.directory.exists() and not is_store(self.directory):
            for path in self.directory.iterdir():
                if path.name != BUNDLES_DIRECTORY and not path.name.startswith("."):
                    raise InputError(f"{path}: is in the way; point `bundle` at an empty directory")

    def _add_bundle(self, bundle: Bundle) -> None:
        """Leave an intact copy untouched, since a station may be reading it."""
        target = self.get_bundle_path(bundle.sha256)
        with suppress(InputError):
            if Bundle.open(target).sha256 == bundle.sha256:
                return
        bundle.copy_to(target)

    def _prune_bundles(self, retained_hashes: set[str]) -> None:
        for path in (self.directory / BUNDLES_DIRECTORY).glob("[0-9a-f]" * 64):
            if path.name not in retained_hashes:
                shutil.rmtree(path)
