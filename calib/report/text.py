"""Formats the acceptance figures and the accuracy comparison for the console."""

import math
from pathlib import Path

from tabulate import tabulate

from calib.evaluation.acceptance import Acceptance, Outcomes
from calib.evaluation.accuracy import METRIC_NAMES
from calib.evaluation.accuracy_gate import Comparison
from edge.core.result import Reason
from edge.io.text import format_path

_CHECK_LABELS = {Reason.DEFECT.value: "low good score"}


def format_acceptance(acceptance: Acceptance) -> str:
    """Return the error rates, their caveats, the confusion matrix and the refused inputs."""
    rates = [
        (name, f"{row.errors} of {row.parts} {kind} parts", f"{row.rate:.1%}", format_bounds(row))
        if row.parts
        else (name, f"no {kind} parts", "not measured", "")
        for name, kind, row in list_error_rates(acceptance)
    ]
    bounds_header = f"one-sided {acceptance.confidence:.0%} bounds"
    columns, rows = build_confusion_matrix(acceptance)
    matrix = [(name, row.parts, *counts) for name, row, counts in rows]
    headers = ["labeled as", "parts", *("\n".join(column.rsplit(" ", 1)) for column in columns)]
    return "\n".join(
        [
            "Acceptance: INT8, cross-validated, with every check",
            tabulate(rates, ["", "count", "rate", bounds_header]),
            *list_acceptance_caveats(acceptance),
            "\nParts that passed, and what stopped the others:",
            tabulate(matrix, headers, disable_numparse=[0]),
            "\nThe bundle does not pass:",
            *(f"- {description}" for description in acceptance.refused_inputs),
        ]
    )


def list_error_rates(acceptance: Acceptance) -> list[tuple[str, str, Outcomes]]:
    """Return the name of each headline rate, the kind of part that it counts, and its figures."""
    return [
        ("Escapes", "defective", acceptance.escapes),
        ("False rejects", "good", acceptance.false_rejects),
    ]


def format_bounds(row: Outcomes) -> str:
    """Round the bounds outward, so that a small upper bound is never printed as 0."""
    low, high = math.floor(1000 * row.lower_bound), math.ceil(1000 * row.upper_bound)
    return f"{low / 10}% to {high / 10}%"


def build_confusion_matrix(
    acceptance: Acceptance,
) -> tuple[list[str], list[tuple[str, Outcomes, list[int]]]]:
    """Return the column labels, and each row's label, outcomes and counts by column."""
    rows = [*acceptance.classes.items(), ("good parts", acceptance.false_rejects)]
    checks = sorted({check for _, row in rows for check in row.stopped_by_check})
    labels = [_CHECK_LABELS.get(check, check.replace("_", " ")) for check in checks]

    def list_counts(row: Outcomes) -> list[int]:
        by_class = [row.stopped_by_class.get(name, 0) for name in acceptance.classes]
        return [row.passed, *by_class, *(row.stopped_by_check.get(check, 0) for check in checks)]

    columns = ["passed", *acceptance.classes, *labels]
    return columns, [(name, row, list_counts(row)) for name, row in rows]


def list_acceptance_caveats(acceptance: Acceptance) -> list[str]:
    """Return sentences about the parts that `acceptance` does not cover."""
    notes = []
    if not acceptance.false_rejects.parts:
        notes.append(
            "With no good validation parts, a model that stops every part would also have no "
            "escapes; add some."
        )
    if names := acceptance.uncalibrated_classes:
        notes.append(f"Calibration never saw {', '.join(names)}; add training images.")
    if names := [name for name, row in acceptance.classes.items() if not row.parts]:
        notes.append(f"No validation image shows {', '.join(names)}; those escapes are unmeasured.")
    if names := [name for name, row in acceptance.classes.items() if row.rate == 1]:
        notes.append(f"Every part with {', '.join(names)} escapes.")
    return notes


def format_short_path(path: Path) -> str:
    """Keep the parent directory, since file names repeat between classes."""
    return format_path(Path(*path.parts[-2:]))


def format_comparison(comparison: Comparison, deployed: str = "INT8") -> str:
    """Return the per-class table and its caveats. `deployed` labels the non-float columns."""
    before, after = comparison.reference, comparison.int8
    rows: list[tuple[object, ...]] = []
    for rule, old, new in zip(comparison.classes, before.classes, after.classes, strict=True):
        threshold = f"{rule.review_from:.2f}" if rule.role == "defect" else rule.role
        rows.append((rule.name, old.parts, old.quality, new.quality, old.held, new.held, threshold))
    detected = (before.defective_parts - before.escapes, after.defective_parts - after.escapes)
    rows.append(("all defects", before.defective_parts, None, None, *detected))
    if before.good_parts:
        false_rejects = (before.false_rejects, after.false_rejects)
        rows.append(("good parts", before.good_parts, None, None, *false_rejects))
    overall, by_class = get_metric_names(comparison)
    headers = [f"{side}\n{column}" for column in (by_class, "held") for side in ("float", deployed)]
    formats = ("", "", ".1f", ".1f", "", "", ".2f")
    table = tabulate(rows, ["", "parts", *headers, "held\nfrom"], floatfmt=formats)
    summary = f"{overall}: float {before.quality:.1f}, {deployed} {after.quality:.1f}"
    return "\n".join([table, "", summary, *list_caveats(comparison)])


def get_metric_names(comparison: Comparison) -> tuple[str, str]:
    """Return the names of the overall and per-class metrics. Neither is a recall of verdicts."""
    metric = comparison.int8.metric
    return ("Top-1 accuracy", "top-1") if metric == "recall" else METRIC_NAMES[metric]


def list_caveats(comparison: Comparison) -> list[str]:
    """Return sentences that say what `comparison` does and does not establish."""
    notes, model = [], comparison.reference
    if not model.good_parts:
        notes.append("The validation split has no good parts, so false rejects were not measured.")
    inconclusive = [loss for loss in comparison.losses if loss.outcome == "too few examples"]
    if inconclusive and not comparison.failures:
        required = ", ".join(
            f"{loss.more_examples} for {loss.measure}" for loss in inconclusive[:8]
        )
        required += ", ..." if inconclusive[8:] else ""
        notes += [
            "Accuracy is unproven: too few examples to show that the losses are within budget.",
            "No defect that float clearly detects is lost, and scores match float's to "
            f"{comparison.score_shift:.3f}.",
            f"Further validation images needed: about {required}.",
        ]
    elif not comparison.failures:
        notes.append("Every loss is within its budget.")
    return notes
