"""Prometheus metrics. They are read from the records, so a scrape does not load the runtime."""

import shutil
from collections.abc import Iterator
from itertools import accumulate

from flask import Blueprint, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from edge.records.recorder.status import RuntimeStatus, is_station_running, read_status
from edge.records.storage import counts, gaps, model_configurations, parts
from edge.records.storage.image_store import IMAGE_CATEGORIES
from edge.review.context import get_db, get_records_directory

blueprint = Blueprint("metrics", __name__)

_COUNTERS = (
    ("parts", "verdict", "verdict", "Parts recorded."),
    ("reasons", "reason", "reason", "Parts recorded, by the reason for their verdict."),
    ("defects", "defect", "class", "Parts not passed, by defect class."),
    ("images_evicted", "evicted", "category", "Images deleted to stay within image_budget_mb."),
)
_FIXED_LABELS = {"verdict": counts.VERDICTS, "evicted": IMAGE_CATEGORIES}  # exported even while 0


@blueprint.get("/metrics")
def get_metrics() -> Response:
    """Serve all metrics in the Prometheus text format."""
    return Response(generate_latest(_RecordsCollector()), content_type=CONTENT_TYPE_PLAIN_0_0_4)


class _RecordsCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        yield from _collect_totals(counts.get_overall_totals(get_db()))
        yield from _collect_state()


def _collect_totals(totals: counts.Totals) -> Iterator[Metric]:
    for name, kind, label, description in _COUNTERS:
        counter = CounterMetricFamily(f"flawgate_{name}", description, labels=[label])
        for value in _FIXED_LABELS.get(kind, totals[kind]):
            counter.add_metric([value], totals[kind][value])
        yield counter
    dropped_count = totals["image"]["dropped"]
    yield CounterMetricFamily("flawgate_images_not_kept", "Images not written.", dropped_count)
    bounds, latency = counts.LATENCY_BOUNDS_MS, totals["latency"]
    cumulative_counts = accumulate(latency[str(bound)] for bound in bounds)
    bucket_labels = [*(str(ms / 1000) for ms in bounds[:-1]), "+Inf"]
    yield HistogramMetricFamily(
        "flawgate_latency_seconds",
        "From trigger to verdict.",
        buckets=list(zip(bucket_labels, cumulative_counts, strict=True)),
        sum_value=latency["sum_us"] / 1e6,
    )


def _collect_state() -> Iterator[Metric]:
    directory = get_records_directory()
    status = read_status(directory)
    db, reported = get_db(), status or RuntimeStatus(accepting=False)
    gap_count = len(gaps.list_gaps(db, is_station_running(directory)))
    for name, description, value in (
        ("station_up", "The station has reported recently.", status is not None),
        ("recording", "Parts can be stored.", reported.accepting),
        ("faults", "Active faults.", len(reported.faults)),
        ("warnings", "Active warnings.", len(reported.warnings)),
        ("gaps", "Gaps in the records.", gap_count),
        ("review_queue", "Frames that wait for a decision.", parts.count_images(db, "review")),
        ("unknown_images", "Files not in the database.", reported.unknown_image_count),
        ("unknown_image_bytes", "Size of those files.", reported.unknown_image_bytes),
        ("disk_free_bytes", "Free space for the records.", shutil.disk_usage(directory).free),
    ):
        yield GaugeMetricFamily(f"flawgate_{name}", description, value)
    flags = GaugeMetricFamily("flawgate_raised", "Each active flag.", labels=["kind", "text"])
    kinds = {"state": reported.state, "fault": reported.faults, "warning": reported.warnings}
    for kind, texts in kinds.items():
        for text in dict.fromkeys(texts):
            flags.add_metric([kind, text], 1)
    yield flags
    models = GaugeMetricFamily(
        "flawgate_model_info", "Each station's model.", labels=["station", "bundle", "engine"]
    )
    for station, model in model_configurations.get_active_configurations(db).items():
        models.add_metric([station, model.bundle, model.engine], 1)
    yield models
