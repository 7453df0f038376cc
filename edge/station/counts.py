"""Part counts by verdict and by reason."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from edge.core.part import Part
from edge.core.result import Reason, Verdict
from edge.plc.snapshot import Totals

_OUTCOMES = (*Verdict, None)


@dataclass
class Counts:
    """Counts since the first synchronization. Each trigger has one verdict and one reason."""

    verdicts: Counter[Verdict | None] = field(default_factory=Counter)
    reasons: Counter[Reason] = field(default_factory=Counter)
    rejects_in_a_row: int = 0  # consecutive parts that did not pass, for any reason

    def add(self, part: Part) -> None:
        self.verdicts[part.verdict] += 1
        self.reasons[part.reason] += 1
        self.rejects_in_a_row = 0 if part.verdict is Verdict.PASS else self.rejects_in_a_row + 1

    def get_totals(self) -> Totals:
        by_verdict = [self.verdicts[verdict] for verdict in _OUTCOMES]
        return Totals(sum(by_verdict), *by_verdict)

    def to_json(self) -> dict[str, Any]:
        verdicts = {str(v or "not_inspected"): self.verdicts[v] for v in _OUTCOMES}
        reasons = {str(reason): self.reasons[reason] for reason in Reason}
        return {"triggers": self.get_totals().triggers, **verdicts, "reasons": reasons}

    def __str__(self) -> str:
        parts = " + ".join(f"{self.verdicts[v]} {v or 'not inspected'}" for v in _OUTCOMES)
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.reasons.items())
        return f"{self.get_totals().triggers} triggers = {parts}" + (
            f" ({reasons})" if reasons else ""
        )
