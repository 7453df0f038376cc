"""Faults and warnings are latched until the PLC resets them, so that none is missed."""

import logging
from typing import Generic, TypeVar

from edge.plc.snapshot import FaultFlags, WarningFlags, get_flag_names

log = logging.getLogger(__name__)

Flags = TypeVar("Flags", FaultFlags, WarningFlags)


class Latch(Generic[Flags]):
    """Tracks the flags that are `active` now, and those `latched` since the last reset."""

    def __init__(self, no_flags: Flags, kind: str) -> None:
        self.active: Flags = no_flags
        self.latched: Flags = no_flags
        self._kind = kind

    def update(self, active: Flags) -> None:
        """Replace the active flags, and latch them."""
        self.active = active
        self.trip(active)

    def trip(self, flags: Flags) -> None:
        """Latch `flags` without making them active, as for a momentary event."""
        if new_flags := flags & ~self.latched:
            log.warning("%s: %s", self._kind, ", ".join(get_flag_names(new_flags)))
            self.latched |= new_flags

    def reset(self) -> None:
        """Clear the latched flags that are no longer active."""
        self.latched = self.active
