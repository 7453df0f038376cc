"""A bundle's cross-validated escape and false-reject rates, and the absolute limits on them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import asdict

from calib.calibration.selection import is_defective
from calib.datasets import Sample
from calib.evaluation.binomial import CONFIDENCE, ErrorRate
from calib.evaluation.predictions import Prediction
from calib.evaluation.thresholds import split_folds
from edge.core.result import Reason, Verdict
from edge.rules.thresholds import VerdictDecision, VerdictPolicy

DEFAULT_MIN_RECALL, DEFAULT_MAX_FALSE_REJECT = 0.8, 0.2


@dataclass(frozen=True)
class InspectedPart:
    """A validation part's verdict under `policy`, which was fitted without that part."""

    prediction: Prediction
    policy: VerdictPolicy
    decision: VerdictDecision

    @property
    def is_defective(self) -> bool:
        return is_defective(self.prediction.sample, self.policy.defect_ids)

    @property
    def is_error(self) -> bool:
        """Whether the part is an escape or a false reject."""
        return self.is_defective == (self.decision.verdict is Verdict.PASS)


type InspectPart = Callable[[Prediction], InspectedPart]


class Outcomes(ErrorRate, frozen=True):
    """One row of the confusion matrix. The errors are escapes, or false rejects for good parts."""

    passed: int
    stopped_by_class: dict[str, int]  # by the defect class that decided the verdict
    stopped_by_check: dict[str, int]  # the others, by `Reason`; "defect" is a low good score


@dataclass(frozen=True)
class AcceptanceLimits:
    """The user's limits, as fractions. None selects the default."""

    min_recall: float | None = None  # of each class; the default is of all defective parts
    max_false_reject: float | None = None

    def describe(self, has_good_parts: bool) -> list[str]:
        """Return the criteria that apply, as the report states them."""
        scope = "all defective parts" if self.min_recall is None else "each defect class"
        min_recall = DEFAULT_MIN_RECALL if self.min_recall is None else self.min_recall
        criteria = [f"at most {100 * (1 - min_recall):.4g}% of {scope} escape"]
        if has_good_parts:
            percent = 100 * self._get_max_false_reject()
            criteria.append(f"at most {percent:.4g}% of good parts are rejected")
        return criteria

    def find_failures(self, parts: Sequence[InspectedPart]) -> Iterator[str]:
        """Describe each limit that the measured rates of `parts` violate."""
        escapes, false_rejects, by_class = _count_groups(parts)
        if self.min_recall is None:
            if _has_lower_recall(escapes, DEFAULT_MIN_RECALL):
                yield (
                    f"{escapes.errors} of {escapes.parts} defective parts escape "
                    f"({escapes.rate:.1%}), over the default limit of {1 - DEFAULT_MIN_RECALL:.0%} "
                    "(--min-recall overrides it)"
                )
        else:
            for name, row in by_class.items():
                if self.min_recall and not row.parts:
                    yield f"no validation image shows {name}, so --min-recall cannot be checked"
                elif _has_lower_recall(row, self.min_recall):
                    yield (
                        f"{row.errors} of {row.parts} parts with {name} escape, so its recall is "
                        f"under --min-recall {self.min_recall:g}"
                    )
        limit = self._get_max_false_reject()
        if (false_rejects.rate or 0) > limit:
            source = f"--max-false-reject {limit:g}"
            if self.max_false_reject is None:
                source = f"the default limit of {limit:.0%} (--max-false-reject overrides it)"
            yield (
                f"{false_rejects.errors} of {false_rejects.parts} good parts are rejected "
                f"({false_rejects.rate:.1%}), over {source}"
            )

    def _get_max_false_reject(self) -> float:
        return DEFAULT_MAX_FALSE_REJECT if self.max_false_reject is None else self.max_false_reject


class Acceptance(Struct, frozen=True):
    """The acceptance figures, which pass if `failures` is empty. The field names are JSON keys."""

    variant: str
    confidence: float
    escapes: Outcomes
    false_rejects: Outcomes
    classes: dict[str, Outcomes]  # by defect class; a part counts in each class that it shows
    uncalibrated_classes: list[str]  # that no calibration image shows
    refused_inputs: list[str]
    criteria: list[str]
    failures: list[str]


def cross_validate(
    predictions: Sequence[Prediction], fit: Callable[[Sequence[Prediction]], InspectPart]
) -> list[InspectedPart]:
    """Inspect each fold with what `fit` returns for the other folds. The result is by path."""
    parts: list[InspectedPart] = []
    for training, unseen in split_folds(predictions):
        parts += map(fit(training), unseen)
    return sorted(parts, key=lambda part: part.prediction.sample.path)


def summarize_acceptance(
    parts: Sequence[InspectedPart],
    limits: AcceptanceLimits,
    variant: str,
    calibration: Sequence[Sample],
    refused_inputs: Sequence[str],
) -> Acceptance:
    """Count the errors of `parts`, which the graphs of `variant` inspected, and apply `limits`."""
    calibrated_ids = {class_id for sample in calibration for class_id in sample.class_ids.tolist()}
    rules = parts[0].policy.classes
    return Acceptance(
        variant,
        CONFIDENCE,
        *_count_groups(parts),
        uncalibrated_classes=[r.name for i, r in enumerate(rules) if i not in calibrated_ids],
        refused_inputs=list(refused_inputs),
        criteria=limits.describe(not all(part.is_defective for part in parts)),
        failures=list(limits.find_failures(parts)),
    )


def _count_groups(parts: Sequence[InspectedPart]) -> tuple[Outcomes, Outcomes, dict[str, Outcomes]]:
    """Return the outcomes of the defective parts, of the good parts, and of each defect class."""
    policy = parts[0].policy
    by_class = {
        policy.classes[class_id].name: _count_outcomes(
            [part for part in parts if class_id in part.prediction.sample.class_ids]
        )
        for class_id in policy.defect_ids
    }
    defective, good = ([p for p in parts if p.is_defective is flag] for flag in (True, False))
    return _count_outcomes(defective), _count_outcomes(good), by_class


def _count_outcomes(parts: Sequence[InspectedPart]) -> Outcomes:
    by_class, by_check = Counter[str](), Counter[str]()
    for part in parts:
        verdict, reason, _, class_id = part.decision
        if reason is Reason.DEFECT and class_id is not None:
            by_class[part.policy.classes[class_id].name] += 1
        elif verdict is not Verdict.PASS:
            by_check[reason.value] += 1
    rate = ErrorRate.from_counts(sum(part.is_error for part in parts), len(parts))
    passed_count = len(parts) - by_class.total() - by_check.total()
    return Outcomes(
        **asdict(rate),
        passed=passed_count,
        stopped_by_class=dict(by_class),
        stopped_by_check=dict(by_check),
    )


def _has_lower_recall(escapes: ErrorRate, min_recall: float) -> bool:
    return escapes.parts > 0 and (escapes.parts - escapes.errors) / escapes.parts < min_recall
