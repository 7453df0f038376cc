import json

import pytest

from tests.support.commands import run_flawgate, run_flawgate_edge
from tests.support.jetson import get_graph_hashes

SHORT_DURATION = ("--seconds", 0.02)


def test_bench_lists_each_graph_and_saves_predictions_for_diff(bundle, tablets, tmp_path):
    predictions_path = tmp_path / "board.json"
    arguments = (bundle, tablets / "images/val", "--predictions", predictions_path, *SHORT_DURATION)
    rows = json.loads(run_flawgate_edge("bench", *arguments, "--json").stdout)["rows"]
    names = {row["graph"] for row in rows}
    assert {f"fp32.{stage}.b{batch}" for stage in ("scores", "boxes") for batch in (1, 3)} < names
    for row in rows[:-1]:
        assert 0 < row["median_ms"] <= row["p99_ms"] and row["process_mb"] > 20
    assert rows[-1]["graph"].startswith("frame to verdict") and rows[-1]["frames_per_s"] > 0
    scored = run_flawgate("diff", bundle, "--data", tablets, "--results", predictions_path).stdout
    assert (
        "from board.json" in scored
        and json.loads(predictions_path.read_text())["min_score"] == 0.001
    )


def test_bench_table_shows_each_engines_timing_or_failure(jetson, tiny_bundle):
    (slow,) = get_graph_hashes(tiny_bundle, "fp32")
    jetson.configure(crashes=get_graph_hashes(tiny_bundle, "int8-fp16"), delays_ms={slow: 40})
    output = run_flawgate_edge("bench", tiny_bundle, *SHORT_DURATION).stdout
    table = [line.strip("|").split("|") for line in output.splitlines() if line.startswith("|")]
    rows = {
        cells[0].strip(): dict(zip(map(str.strip, table[0]), map(str.strip, cells), strict=True))
        for cells in table[2:]
    }
    assert "- Backend: TensorRT 10.3.0 on Fake" in output and len(rows) == 5
    assert "builder crashed" in rows["int8-fp16.b1"]["Golden check"]
    quick, slow = rows["int8-fp32.scores.b1"], rows["fp32.scores.b1"]
    assert (quick["INT8 layers"], slow["INT8 layers"]) == ("1 of 2", "0 of 2")
    assert float(quick["Median ms"]) < 40 <= float(slow["Median ms"])
    assert int(slow["Frames/s"]) <= 25 and slow["Engine MB"] == "2.0"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--seconds", "nan"], "--seconds"),
        (["--predictions", "p"], "needs images"),
        (["no"], "no:"),
    ],
)
def test_bench_with_bad_input_exits_2(tiny_bundle, tmp_path, arguments, expected):
    process = run_flawgate_edge("bench", tiny_bundle, *arguments, status=2, cwd=tmp_path)
    assert expected in process.stderr and not process.stdout and not (tmp_path / "p").exists()
