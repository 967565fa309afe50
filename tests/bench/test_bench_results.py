"""The benchmark's saved results: merging, showing and drawing them."""

import json
import xml.etree.ElementTree as ET

import pytest
from support.bench import BENCH, MACHINE, importable, python

with importable():
    from run import select
    from suite import documents, table
    from suite.model import Cell, Row, Settings, Target
    from suite.report import Results

VERSION_1 = {
    "format_version": 1,
    "date": "2026-01-01T00:00:00+00:00",
    "seconds": 3.0,
    "full": False,
    "machine": MACHINE,
    "libraries": {"cudamem": "0.1.0", "cupy": "14"},
    "rows": [
        {
            "group": "calls",
            "name": "allocate",
            "title": "allocate and free 1 MiB",
            "unit": "ns",
            "cells": [
                {
                    "library": library, "variant": "", "role": role, "note": "", "error": "",
                    "wrong_bytes": False, "paired": True, "median": median, "count": 1,
                    "min": median, "max": median,
                }
                for library, role, median in [("cudamem", "subject", 100), ("cupy", "peer", 500)]
            ],
            "verdicts": [
                {
                    "target": {"kind": "speedup", "threshold": 4, "against": "peer"},
                    "value": 5.0, "met": True, "reference": "cupy", "incomplete": False,
                }
            ],
        }
    ],
}  # fmt: skip


def measured(gpu="card", **rows):
    """Return a document from (library, role, figure) triples by row."""
    listed = [Row(name, name, "GB/s", (Target("speedup", 1),)) for name in rows]
    results = Results({**MACHINE, "gpu": gpu}, {"group": listed})
    cells = [Cell(row, who, "", role, [value]) for row in rows for who, role, value in rows[row]]
    results.add({"cudamem": "2", "cupy": documents.NOT_INSTALLED}, cells, 2)
    return results.document()


def save(tmp_path, **contents):
    for name, content in contents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))


def test_merging_replaces_whole_rows_and_keeps_the_rest():
    old = measured(b=[("cudamem", "subject", 1), ("a", "peer", 2)], c=[("cudamem", "subject", 3)])
    new = measured(b=[("cudamem", "subject", 4)], a=[("cudamem", "subject", 5)], c=[])
    merged = documents.merge(old, new, ["a", "b"])
    figures = [(row["name"], [c["median"] for c in row["cells"]]) for row in merged["rows"]]
    assert figures == [("a", [5]), ("b", [4]), ("c", [3])]
    assert merged["seconds"] == 4


def test_show_merges_files_of_version_1(tmp_path):
    save(tmp_path, old=VERSION_1, new=measured(upload=[("cudamem", "subject", 50)]))
    shown = python(BENCH / "run.py", "--show", "new.json", "--update", "old.json", cwd=tmp_path)
    assert shown.returncode == 0, shown.stderr
    assert "5.00x cupy (>=4) met" in shown.stdout
    assert "cudamem 2, cupy 14" in shown.stdout
    assert "1 met, 0 missed, 1 not judged, in 5 s" in shown.stdout
    assert shown.stdout == table.render(documents.read(tmp_path / "old.json")) + "\n"


def test_show_opens_the_released_results(tmp_path):
    released = BENCH.parent / "tests" / "released" / "benchmark.json"
    shown = python(BENCH / "run.py", "--show", released, cwd=tmp_path)
    assert shown.returncode == 0, shown.stderr
    assert "4.68x cupy (>=4) met" in shown.stdout


def test_show_keeps_a_stored_row_that_is_no_longer_measured(tmp_path):
    (row,) = VERSION_1["rows"]
    target = {"kind": "within", "threshold": 200, "against": "limit"}
    verdict = {**row["verdicts"][0], "target": target, "value": 135, "reference": "driver"}
    memset = {**row, "name": "memset", "verdicts": [verdict]}
    save(tmp_path, old={**VERSION_1, "rows": [memset]}, new=VERSION_1)
    shown = python(BENCH / "run.py", "--show", "old.json", "new.json", cwd=tmp_path)
    assert shown.returncode == 0, shown.stderr
    assert "+135 on driver (<=200) met" in shown.stdout


@pytest.mark.parametrize("arguments", [["--only", "allocate"], ["--show", "other.json"]])
def test_another_card_is_refused(arguments, tmp_path):
    save(tmp_path, old=VERSION_1, other=measured("another"))
    result = python(BENCH / "run.py", "--update", "old.json", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert "do not make one table" in result.stderr
    assert documents.read(tmp_path / "old.json") == VERSION_1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot read"),
        ("[]", "no benchmark results"),
        ('{"format_version": 1}', "no benchmark results"),
        ('{"format_version": 2}', "format version 2"),
    ],
)
def test_other_files_are_refused(text, message, tmp_path):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=message):
        documents.read(tmp_path / "file")


def test_show_names_the_file_and_the_place_of_a_damaged_row(tmp_path):
    (row,) = VERSION_1["rows"]
    damaged = {key: value for key, value in row.items() if key != "cells"}
    save(tmp_path, good=VERSION_1, bad={**VERSION_1, "rows": [row, damaged]})
    shown = python(BENCH / "run.py", "--show", "good.json", "bad.json", cwd=tmp_path)
    assert shown.returncode == 2
    assert "bad.json is damaged: rows[1].cells is missing" in shown.stderr


def damaged_copies(value):
    """Yield `value` with each of its parts in turn left out, or replaced by one of another type."""
    yield from (None, "x", 1.5, [], [None], {})
    if isinstance(value, dict):
        for key in value:
            yield {name: part for name, part in value.items() if name != key}
            yield from ({**value, key: part} for part in damaged_copies(value[key]))
    elif isinstance(value, list):
        yield from ([part, *value[1:]] for part in damaged_copies(value[0]))


def test_whatever_is_damaged_a_file_is_shown_or_refused_by_name(tmp_path):
    for document in damaged_copies(VERSION_1):
        save(tmp_path, results=document)
        try:
            found = documents.read(tmp_path / "results.json")
        except ValueError as error:
            assert "results.json" in str(error)
        else:
            assert table.render(documents.merge(found, found, [])).endswith(" s")


def test_a_pattern_picks_the_small_sizes():
    (rows,) = select(Settings(), ["sweep_2cpus_up*kib"]).values()
    sizes = (4, 16, 36, 64, 196, 256)
    assert [row.name for row in rows] == [f"sweep_2cpus_upload_{n}kib" for n in sizes]


def test_the_chart_has_the_best_peer_and_is_the_same_each_time(tmp_path):
    pytest.importorskip("matplotlib")
    upload = [("cudamem", "subject", 50), ("cupy", "peer", 7), ("torch", "extra", 24)]
    new = measured(upload=[*upload, ("driver", "limit", 55)], pin=[("cudamem", "subject", 1)])
    save(tmp_path, results=documents.merge(VERSION_1, new, []))
    for name in ("a.svg", "b.svg"):
        result = python(BENCH / "chart.py", "results.json", "-o", name, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
    heading, *texts = (text.text for text in ET.parse(tmp_path / "a.svg").findall(".//{*}text"))
    assert "(card)" in heading
    assert [" ".join(text.split()) for text in texts] == [
        *("Allocate and free 1 MiB", "cudamem 100 ns", "CuPy 500 ns"),
        *("Upload a 1 GiB array", "cudamem 50.0 GB/s", "PyTorch 24.0 GB/s"),
    ]


def test_the_chart_has_the_programs_where_they_were_measured(tmp_path):
    pytest.importorskip("matplotlib")
    results = Results(MACHINE, select(Settings(), ["untouched", "memory"]))
    figures = {
        "run_cuda": {"peer": 8, "subject": 50, "limit": 55},
        "run_cpu": {"peer": 1.4},
        "run_training": {"peer": 50, "subject": 51},
        "run_training_reserved": {"peer": 1000, "subject": 1100},
        "large_training": {"baseline": 50, "peer": 36, "subject": 35},
    }
    cells = [Cell(row, r, "", r, [value]) for row in figures for r, value in figures[row].items()]
    results.add({}, cells, 1)
    save(tmp_path, results=documents.merge(VERSION_1, results.document(), []))

    def texts(*options):
        result = python(BENCH / "chart.py", "results.json", "-o", "a.svg", *options, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        found = ET.parse(tmp_path / "a.svg").findall(".//{*}text")
        return [" ".join(text.text.split()) for text in found]

    assert texts() == [
        "Own time over time under cudamem run (card)",
        *("x.cuda(), 1 GiB", "6.2x (8.0 GB/s to 50.0 GB/s)"),
        *("Training, bound by the GPU", "0.98x (50.0 ms to 51.0 ms)"),
        "GPU memory saved",
        *("Training, bound by the GPU", "10% more (1,000 MiB to 1,100 MiB)"),
        *("Training 1B parameters", "30% less (50.0 GiB to 35.0 GiB; expandable segments 36.0)"),
    ]
    assert "Allocate and free 1 MiB" in texts("--peers")
