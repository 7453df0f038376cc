"""Checks the benchmarks' counts and exit statuses, and not their timings."""

import json
import sys

from tests.support.commands import ROOT, run_command


def test_line_benchmark_passes_no_bad_part():
    process = run_command(
        sys.executable, ROOT / "benchmarks" / "line.py", "--seconds", 2.5, "--json"
    )
    figures = json.loads(process.stdout)
    assert (figures["parts"], figures["bad_parts"]) == (1000, 100)
    assert (figures["false_good"], figures["unaccounted"]) == (0, 0) and figures["good_passed"]


def test_interfaces_benchmark_calls_exit_with_expected_status(tiny_bundle):
    script, sizes = ROOT / "benchmarks" / "interfaces.py", ("--small", 20, "--large", 2)
    rows = json.loads(run_command(sys.executable, script, tiny_bundle, *sizes, "--json").stdout)
    assert rows[-1]["call"] == "load 20, masks"
