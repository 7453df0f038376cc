"""The `flawgate` command. Each subcommand imports lazily, so that `--help` starts quickly."""

from collections.abc import Sequence

from edge.cli.parser import Program
from export.cli import build, diff, export, simulate, train


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, and return the exit status."""
    program = Program(
        "flawgate",
        "Converts a trained defect model into an INT8 bundle.",
        "To inspect images or run a line, use flawgate-edge.",
    )
    for subcommand in (export, build, diff, simulate, train):
        subcommand.register(program)
    return program.run(argv)
