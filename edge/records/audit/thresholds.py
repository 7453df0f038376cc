"""Changes a bundle's thresholds, and previews the effect on stored frames."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edge.core.errors import InputError
from edge.records.storage import audit_log, lots, model_configurations
from edge.records.storage.database import write_transaction
from edge.records.storage.model_configurations import ModelConfiguration, Rules
from edge.rules.thresholds import VerdictPolicy

PREVIEWED_FRAMES, PREVIEWED_DECISIONS = 10_000, 1000
_SEARCHED_RECORDS = 100_000
_MAX_EXAMPLES = 12
# Any other reason, such as a dark frame, is independent of the thresholds.
_DECIDED_BY_SCORES = (
    "reason IN ('good', 'defect', 'out_of_distribution') "
    "AND setup IN (SELECT id FROM setups WHERE bundle = ?)"
)
_SCORE_COLUMNS = "record, view, class_scores, verdict, coalesce(anomaly_score, 0)"


class VerdictChange(NamedTuple):
    """A stored frame's verdict under the old and the new thresholds."""

    record: int
    view: int
    old: str
    new: str


class ThresholdPreview(NamedTuple):
    """The effect of new thresholds on the latest frames and on reviewed frames."""

    frame_count: int
    transition_counts: Counter[tuple[str, str]]  # by old and new verdict
    decided_count: int
    defects_newly_passed: int
    defects_newly_not_passed: int
    good_newly_passed: int
    good_newly_not_passed: int
    examples: list[VerdictChange]  # only frames that have an image


def build_proposed_rules(
    model: ModelConfiguration, thresholds: Mapping[int, tuple[float, float]]
) -> Rules:
    """Apply `thresholds`, which maps class IDs to `review_from` and `reject_from`.

    Raise InputError if a threshold is out of range, or if none changes.
    """
    rules = list(model.classes)
    for index, (review_from, reject_from) in thresholds.items():
        if not 0 < review_from <= reject_from <= 1:
            raise InputError(
                f"{rules[index].name}: give scores above 0 and up to 1, with review no higher "
                "than reject"
            )
        rules[index] = replace(rules[index], review_from=review_from, reject_from=reject_from)
    if tuple(rules) == model.classes:
        raise InputError("these are the active thresholds; change one")
    return tuple(rules)


def preview_thresholds(db: Connection, model: ModelConfiguration, rules: Rules) -> ThresholdPreview:
    """Apply `rules` to the stored scores of the bundle's latest frames and reviewed frames."""
    policies = model.create_verdict_policy(), model.create_verdict_policy(rules)
    latest_rows = db.execute(
        f"SELECT {_SCORE_COLUMNS} FROM views WHERE {_DECIDED_BY_SCORES} "
        "AND record > (SELECT max(record) FROM views) - ? ORDER BY record DESC LIMIT ?",
        (model.bundle, _SEARCHED_RECORDS, PREVIEWED_FRAMES),
    ).fetchall()
    decided = db.execute(
        f"SELECT {_SCORE_COLUMNS}, (SELECT json_extract(new, '$.outcome') "
        "FROM trail WHERE kind = 'decision' AND subject = record || '/' || view "
        "ORDER BY number DESC) FROM (SELECT record, view FROM images WHERE shelf = 'decided' "
        f"ORDER BY record DESC LIMIT ?) JOIN views USING (record, view) WHERE {_DECIDED_BY_SCORES}",
        (PREVIEWED_DECISIONS, model.bundle),
    ).fetchall()
    changes = _find_verdict_changes(latest_rows, *policies)
    decided_changes = _find_verdict_changes(decided, *policies)
    outcomes = {(record, view): outcome for record, view, *_, outcome in decided}
    flips = Counter(
        (outcomes[change.record, change.view], change.new == "pass")
        for change in decided_changes
        if "pass" in (change.old, change.new)
    )
    return ThresholdPreview(
        frame_count=len(latest_rows),
        transition_counts=Counter((change.old, change.new) for change in changes),
        decided_count=len(decided),
        defects_newly_passed=flips["defect", True],
        defects_newly_not_passed=flips["defect", False],
        good_newly_passed=flips["good", True],
        good_newly_not_passed=flips["good", False],
        examples=_select_examples(db, [*dict.fromkeys(decided_changes + changes)]),
    )


def change_thresholds(
    db: Connection, bundle: str, old: Rules, new: Rules, author: audit_log.ChangeAttribution
) -> None:
    """Replace rules `old` with `new`, or raise InputError if `old` or `bundle` is stale."""
    with write_transaction(db):
        if (model_configurations.get_threshold_overrides(db, bundle) or old) != old:
            raise InputError("the thresholds were changed meanwhile; preview yours again")
        models = model_configurations.get_active_configurations(db).values()
        if all(model.bundle != bundle for model in models):
            raise InputError("the bundle was replaced meanwhile; preview the change again")
        lot = lots.get_open_lot(db)
        audit_log.append(db, "thresholds", bundle, new, author, default=old, lot=lot)


def _find_verdict_changes(
    rows: Sequence[tuple[int, int, bytes, str, float]], old: VerdictPolicy, new: VerdictPolicy
) -> list[VerdictChange]:
    """Each row has a record, a view, class scores, a stored verdict and an anomaly score."""
    scores = np.frombuffer(b"".join(row[2] for row in rows), "<f4").reshape(-1, len(old.classes))
    thresholds = [old.review_from, old.reject_from, new.review_from, new.reject_from]
    is_over = scores[:, None] >= np.array(thresholds)
    crossing = np.flatnonzero((is_over[:, :2] != is_over[:, 2:]).any(axis=(1, 2)))
    verdict_cache: dict[object, list[str]] = {}
    changes = []
    for index in crossing.tolist():
        record, view, _, stored_verdict, anomaly_score = rows[index][:5]
        # Passes over the same thresholds get the same verdicts, and nearly all frames are passes.
        cache_key = is_over[index].tobytes() if stored_verdict == "pass" else index
        if cache_key not in verdict_cache:
            verdict_cache[cache_key] = [
                policy.decide_verdict(scores[index], anomaly_score=anomaly_score).verdict.value
                for policy in (old, new)
            ]
        changes.append(VerdictChange(record, view, *verdict_cache[cache_key]))
    return [change for change in changes if change.old != change.new]


def _select_examples(db: Connection, changes: list[VerdictChange]) -> list[VerdictChange]:
    query = "SELECT 1 FROM images WHERE (record, view) = (?, ?)"
    stored = (c for c in changes if db.execute(query, (c.record, c.view)).fetchone())
    return list(islice(stored, _MAX_EXAMPLES))
