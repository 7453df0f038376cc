"""`flawgate-edge feedback` and `replay`: stored frames as a dataset, or through a new bundle."""

from pathlib import Path
from typing import Any

from edge.cli.options import (
    add_line_command,
    add_lot_option,
    add_output_option,
    add_station_option,
    load_records_config,
    print_result,
    select_lot,
    select_station,
)
from edge.cli.parser import Program
from edge.feedback import dataset_export, replay
from edge.inference.inspector import Inspector
from edge.records.audit import decisions, overrides
from edge.records.reports import lot_reports
from edge.records.storage import model_configurations, parts
from edge.records.storage.database import open_database, read_transaction


def _export_feedback(arguments: Any) -> None:
    """Export reviewers' decisions as a dataset for `flawgate train` and `flawgate build`."""
    directory, station = load_records_config(arguments).path, select_station(arguments)
    with open_database(directory) as db:
        lot = select_lot(db, arguments)
        with read_transaction(db):
            frames = list(parts.iterate_frames_with_images(db, station.name, lot, "decided"))
            evicted_count = decisions.count_evicted(db, station.name, lot.name if lot else None)
        output = arguments.output
        exported = dataset_export.export_dataset(
            db, directory, frames, station.scan, output, evicted_count
        )
    print_result(
        arguments,
        exported,
        f"wrote {arguments.output} ({exported.format}): "
        f"{lot_reports.format_counts(exported.frames)}",
        f"left out: {lot_reports.format_counts(exported.left_out)}",
    )


def _replay_frames(arguments: Any) -> None:
    """List the stored images whose verdicts a candidate bundle would change."""
    directory, station = load_records_config(arguments).path, select_station(arguments)
    settings = (arguments.bundle, station.backend, station.precision)
    with open_database(directory) as db, Inspector(*settings, threads=station.threads) as inspector:
        candidate = inspector.bundle.sha256
        rules = model_configurations.get_threshold_overrides(db, candidate) or inspector.classes
        deployed = model_configurations.get_active_configurations(db).get(station.name)
        if deployed and deployed.bundle != candidate:
            # `update` would carry these thresholds over.
            rules = overrides.apply_ceilings(rules, overrides.read_ceilings(db, deployed.bundle))
        inspector.set_thresholds(rules)
        frames = parts.iterate_frames_with_images(db, station.name, select_lot(db, arguments))
        replayed = replay.replay_frames(db, directory, frames, inspector, station.scan)
    print_result(arguments, replayed, *replayed.format_lines())


def register_commands(program: Program) -> None:
    """Add `feedback` and `replay` to `program`."""
    add_line_command(
        program, "feedback", _export_feedback, add_output_option, add_lot_option, add_station_option
    )
    parser = add_line_command(program, "replay", _replay_frames, add_lot_option, add_station_option)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
