"""Keeps a station's inspector up to date with its bundle store.

A new bundle starts on probation, during which any failure restores the previous one. Later failures
do not, since an outdated model does not fix a GPU fault.
"""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from edge.bundle.store import BundleStore
from edge.bundle.store_state import StoreChange, StoreState, is_store
from edge.core.errors import InputError
from edge.inference.inspector import Inspector

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.25
PROBATION_S, PROBATION_FRAME_COUNT = 600, 1000  # both are required, since a line may be idle
MAX_CRASHES = 3

# Run IDs include the boot ID, so that power cuts do not count as crashes.
_BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
_RUN_ID = f"{_BOOT} {uuid.uuid4()}"


class _LoadedBundle(NamedTuple):
    inspector: Inspector
    change: StoreChange | None


class BundleReloader:
    """Loads updates from the store at `path` in the background. A plain bundle never changes."""

    def __init__(self, path: Path, open_inspector: Callable[[Path], Inspector]) -> None:
        self._store, self._open_inspector = BundleStore(path), open_inspector
        self.update_failed = False
        self._pending: deque[_LoadedBundle] = deque()
        self._retired: deque[Inspector] = deque()
        self._failed_state: StoreState | None = None  # is not retried
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._poll_thread = threading.Thread(target=self._poll_store, name="updates", daemon=True)
        if is_store(path):
            self._activate(self._load_initial_bundle())
            self._newest_sha256 = self._inspector.bundle.sha256  # active or pending
            self._poll_thread.start()
        else:
            self._activate(_LoadedBundle(open_inspector(path), None))

    def get_inspector(self) -> Inspector:
        """Activate any pending bundle and return its inspector. This never blocks."""
        while self._pending:
            retired = self._inspector
            self._activate(self._pending.popleft())
            self._retired.append(retired)
        return self._inspector

    def fall_back(self) -> bool:
        """Handle a failure of the inspector, and return whether another bundle will replace it."""
        if not self._poll_thread.is_alive():
            return False
        with self._lock:
            try:
                state, failed = self._store.get_state(), self._inspector.bundle.sha256
                if state.on_probation and state.previous:
                    # Stored first, so the next process rolls back if this one has lost the GPU.
                    self._store.roll_back_failed_bundle(
                        failed, state.previous[-1], "it could not inspect a part"
                    )
                if (state := self._store.get_state()).current != self._newest_sha256:
                    self._queue_bundle(state)
            except Exception as error:
                log.warning("cannot roll back to the previous bundle: %s", error)
        return bool(self._pending)

    def close(self) -> None:
        self._closing.set()
        if self._poll_thread.is_alive():
            self._poll_thread.join(POLL_INTERVAL_S * 4)  # shorter than an engine build
            self._mark_run(self._newest_sha256, is_running=False)
        for inspector in (self._inspector, *(loaded.inspector for loaded in self._pending)):
            inspector.close()
        self._close_retired()

    def _activate(self, loaded: _LoadedBundle) -> None:
        self._inspector, self.change = loaded
        self._activated_at = time.monotonic()

    def _load_initial_bundle(self) -> _LoadedBundle:
        state = self._store.get_state()
        self.update_failed = state.failed is not None
        if not (state.on_probation and state.previous):
            return self._load_bundle(state)
        cause = f"the station crashed {MAX_CRASHES} times"
        if len(_list_crashed_runs(state)) < MAX_CRASHES:
            try:
                return self._load_bundle(state)
            except Exception as error:
                cause = str(error)
        # If this fails too, the update is not the cause, so the store is left unchanged.
        inspector = self._open_inspector(self._store.get_bundle_path(state.previous[-1]))
        self._roll_back(state, state.previous[-1], cause)
        return _LoadedBundle(inspector, self._store.get_state().change)

    def _load_bundle(self, state: StoreState) -> _LoadedBundle:
        self._mark_run(state.current, is_running=True)  # first, since loading may be what crashes
        try:
            return _LoadedBundle(
                self._open_inspector(self._store.get_bundle_path(state.current)), state.change
            )
        except BaseException:
            self._mark_run(state.current, is_running=False)
            raise

    def _queue_bundle(self, state: StoreState) -> None:
        self.update_failed = state.failed is not None
        self._pending.append(self._load_bundle(state))
        self._newest_sha256 = state.current

    def _poll_store(self) -> None:
        last_error = ""
        while not self._closing.wait(POLL_INTERVAL_S):
            self._close_retired()
            try:
                with self._lock:
                    self._apply_state(self._store.get_state())
            except (InputError, OSError) as error:
                self.update_failed = True
                if str(error) != last_error:
                    log.warning("keeping the active bundle: %s", error)
                last_error = str(error)

    def _apply_state(self, state: StoreState) -> None:
        if state.current == self._newest_sha256:
            self.update_failed = state.failed is not None
            if state.on_probation and self._has_passed_probation(state.current):
                self._store.update_state(state.current, _end_probation)
        elif state != self._failed_state:
            try:
                self._queue_bundle(state)
            except Exception as error:  # the active bundle must survive any load error
                self._roll_back(state, self._newest_sha256, str(error))

    def _has_passed_probation(self, sha256: str) -> bool:
        return (
            self._inspector.bundle.sha256 == sha256
            and self._inspector.frames_inspected >= PROBATION_FRAME_COUNT
            and time.monotonic() - self._activated_at >= PROBATION_S
        )

    def _roll_back(self, state: StoreState, fallback_sha256: str, cause: str) -> None:
        log.warning(
            "bundle %.12s failed, so %.12s is used: %s", state.current, fallback_sha256, cause
        )
        self.update_failed, self._failed_state = True, state
        try:
            self._store.roll_back_failed_bundle(state.current, fallback_sha256, cause)
        except OSError as error:  # a full or read-only disk must not stop the line
            log.warning("cannot record the rollback in %s: %s", self._store.directory, error)

    def _mark_run(self, sha256: str, is_running: bool) -> None:
        def update_runs(state: StoreState) -> StoreState:
            current_runs = [_RUN_ID] if is_running and state.on_probation else []
            return replace(state, probation_runs=(*_list_crashed_runs(state), *current_runs))

        try:
            self._store.update_state(sha256, update_runs)
        except (InputError, OSError) as error:
            log.warning("crashes will not be counted in %s: %s", self._store.directory, error)

    def _close_retired(self) -> None:
        """Runs outside the inference thread, since freeing GPU memory synchronizes the device."""
        while self._retired:
            self._retired.popleft().close()


def _list_crashed_runs(state: StoreState) -> list[str]:
    return [run for run in state.probation_runs if run.startswith(_BOOT) and run != _RUN_ID]


def _end_probation(state: StoreState) -> StoreState:
    return replace(state, on_probation=False, probation_runs=())
