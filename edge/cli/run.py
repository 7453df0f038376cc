"""`flawgate-edge run`: the line runtime, and its rate check."""

import signal
from pathlib import Path
from typing import Any

from edge.cli.options import add_line_command, print_result
from edge.cli.parser import Program
from edge.core.errors import CheckError
from edge.diagnostics.rate_check import check_line
from edge.station.config import LineConfig, load_line_config
from edge.station.line_runtime import LineRuntime


def _run_line(arguments: Any) -> None:
    """Run the line's stations until the process is stopped."""
    line = load_line_config(arguments.line)
    if arguments.check:
        return _check_rate(line, arguments)
    with LineRuntime(line, arguments.alive) as runtime:
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, lambda *_: runtime.stop())
        counts = runtime.run()
    print_result(arguments, {"backend": str(runtime), **counts.to_json()}, counts)


def _check_rate(line: LineConfig, arguments: Any) -> None:
    checks = check_line(line)
    rows = [{"ok": check.ok, "subject": check.subject, "detail": check.detail} for check in checks]
    lines = [
        f"{'ok' if check.ok else 'FAILED':6}  {check.subject}: {check.detail}" for check in checks
    ]
    print_result(arguments, rows, *lines)
    if failed := [check.subject for check in checks if not check.ok]:
        raise CheckError(
            f"the line cannot carry {line.rate:g} parts a second ({'; '.join(failed)}); "
            "docs/commissioning.md has the remedies"
        )


def register_commands(program: Program) -> None:
    """Add `run` to `program`."""
    parser = add_line_command(program, "run", _run_line)
    parser.add_argument("--check", action="store_true", help="open every device and check the rate")
    parser.add_argument("--alive", type=Path, metavar="FILE", help="touched while inference runs")
