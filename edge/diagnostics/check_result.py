"""The result type of `doctor` and `run --check`."""

from typing import Literal

from msgspec import Struct

CheckStatus = Literal["ok", "warning", "fault"]


class CheckResult(Struct, frozen=True):
    """The outcome of one check. The field names are the JSON keys of `doctor`."""

    subject: str
    status: CheckStatus
    detail: str
    fix: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the line can run: a warning does not prevent that, but a fault does."""
        return self.status != "fault"

    def __str__(self) -> str:
        line = f"{self.status:8}{self.subject:13} {self.detail}"
        return f"{line}\n{'':22}fix: {self.fix}" if self.fix else line
