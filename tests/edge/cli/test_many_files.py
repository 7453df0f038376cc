"""`map_with_prefetch`, and `inspect`, which uses it to decode and annotate images."""

import os
import threading
from contextlib import closing

import pytest

from edge.cli import main
from edge.io.images import encode_png, read_image
from edge.io.prefetch import map_with_prefetch
from tests.support.tiny_bundle import create_frame


@pytest.fixture(autouse=True, params=[1, 3])
def core_count(request, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(request.param)))
    return request.param


def test_prefetch_keeps_order_and_bounds_lookahead(core_count):
    consumed = []
    items = (consumed.append(number) or number for number in range(200))
    for number, result in enumerate(map_with_prefetch(str, items)):
        assert result == str(number) and len(consumed) <= number + 1 + 2 * core_count
    assert number == 199


def test_prefetch_processes_next_item_concurrently(core_count):
    started = [threading.Event() for _ in range(3)]
    with closing(map_with_prefetch(threading.Event.set, started)) as results:
        next(results)
        assert started[1].wait(30 if core_count > 1 else 0) == (core_count > 1)


def test_prefetch_raises_first_error_in_order_and_stops_threads():
    before, results = set(threading.enumerate()), []
    with pytest.raises(ValueError, match="first"):
        results.extend(map_with_prefetch(int, ["0", "1", "first", "second", *"9" * 50]))
    assert results == [0, 1] and set(threading.enumerate()) <= before


@pytest.fixture
def images(tmp_path):
    """Every third is dark, and each has a height of its own."""
    (tmp_path / "images").mkdir()
    for number in range(30):
        image = create_frame(220 if number % 3 else 30).repeat(number + 1, axis=0)
        (tmp_path / "images" / f"{number:02}.png").write_bytes(encode_png(image))
    return tmp_path / "images"


def run_inspect(bundle, images, output_directory):
    return main(["inspect", str(bundle), str(images), "--save", str(output_directory)])


def test_inspect_matches_each_verdict_and_annotation_to_its_file(
    tiny_bundle, images, tmp_path, capsys
):
    output_directory = tmp_path / "drawn"
    output_directory.mkdir()
    for name in ("00.png.inspected.png", "notes.txt"):
        (output_directory / name).write_text("earlier")
    assert run_inspect(tiny_bundle, images, output_directory) == 0
    *lines, totals = capsys.readouterr().out.splitlines()
    assert totals.startswith("20 pass, 0 review, 10 reject")
    for number, line in enumerate(lines):
        assert line.split()[:2] == ["pass" if number % 3 else "reject", f"{images}/{number:02}.png"]
        assert (
            len(read_image(output_directory / f"{number:02}.png.inspected.png"))
            == 16 * (number + 1) + 20
        )
    assert (
        len(list(output_directory.iterdir())) == 31
        and (output_directory / "notes.txt").read_text() == "earlier"
    )


@pytest.mark.parametrize(
    "fault", ["images/00.png", "images/29.png", "out", "out/drawn/29.png.inspected.png/file"]
)
def test_inspect_error_leaves_no_partial_result(tiny_bundle, images, tmp_path, capsys, fault):
    (tmp_path / fault).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / fault).write_text("in the way")
    before = set(tmp_path.rglob("*"))
    assert run_inspect(tiny_bundle, images, tmp_path / "out" / "drawn") == 2
    output = capsys.readouterr()
    assert not output.out and f"{tmp_path / fault.removesuffix('/file')}: " in output.err
    assert set(tmp_path.rglob("*")) == before
