"""The `flawgate-edge` command."""

from collections.abc import Sequence
from importlib import import_module

from edge.cli.parser import Program

# In the order of `--help`.
_SUBCOMMAND_MODULES = (
    "inspect", "run", "capture", "plc_sim", "engine", "bench", "doctor", "updates",
    "records", "review", "feedback", "optics",
)  # fmt: skip


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, by default the process's arguments, and return its status."""
    program = Program(
        "flawgate-edge",
        "Inspects parts with a bundle, and reports the verdicts to the PLC.",
        "To train a model or build a bundle, use flawgate on a host.",
    )
    # Imported lazily, since `export` shares `edge.cli.parser` and needs no subcommand.
    for name in _SUBCOMMAND_MODULES:
        import_module(f"edge.cli.{name}").register_commands(program)
    return program.run(argv)
