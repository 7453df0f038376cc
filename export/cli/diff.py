"""`flawgate diff`: compares a bundle's INT8 and float models."""

from argparse import Namespace
from pathlib import Path

from edge.cli.parser import Program, print_json
from edge.core.errors import CheckError
from export.cli.extras import require_export_extra


def register(program: Program) -> None:
    """Add the `diff` subcommand to `program`."""
    parser = program.add_command("diff", _run_diff)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("--data", type=Path, required=True, help="labeled images")
    parser.add_argument(
        "--results", type=Path, metavar="FILE", help="`inspect --json` output from the device"
    )


def _run_diff(arguments: Namespace) -> None:
    """Compare a bundle's INT8 and float models, by layer and by task accuracy."""
    require_export_extra()
    from export.pipeline.diff import diff

    report = diff(arguments.bundle, arguments.data, arguments.results)
    if arguments.json:
        print_json(report)
    else:
        print(report.as_text())
    if failures := report.comparison.failures:
        raise CheckError("; ".join(failures))
