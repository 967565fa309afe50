"""The benchmark suite: its arithmetic, its isolation of failures, and a smoke run."""

import json
import os
import re
import textwrap

import numpy as np
import pytest
from support.bench import BENCH, MACHINE, importable, python

with importable():
    from suite import checks, documents, table
    from suite.groups import GROUPS
    from suite.groups.footprint import CAPS, smallest_cap
    from suite.model import Cell, Row, Settings, Target, WrongBytesError
    from suite.report import Results
    from suite.verdicts import judge


def cell(library, role, *samples, row="row", **more):
    return Cell(row, library, "", role, list(samples), **more)


def row_with(target, unit="ns"):
    return Row("row", "title", unit, (target,))


@pytest.mark.parametrize(
    ("unit", "target", "ours", "peers", "value", "met"),
    [
        ("ns", Target("speedup", 4), 100, [900, 400], 4, True),
        ("ns", Target("speedup", 4), 100, [900, 399], 3.99, False),
        ("GB/s", Target("speedup", 0.85), 45, [10, 50], 0.9, True),
        ("GB/s", Target("speedup", 0.85), 40, [10, 50], 0.8, False),
        ("GB/s", Target("speedup", None), 40, [50], 0.8, None),
        ("ms", Target("ratio", 3), 30, [10], 3, True),
        ("ms", Target("ratio", 3), 31, [10], 3.1, False),
        ("MiB", Target("ratio", 1), 0, [0], 1, True),
        ("x", Target("rounded", 0), 1.044, [1.036, 1.6], 0, True),
        ("x", Target("rounded", 0), 1.046, [1.044, 1.6], 0.01, False),
        ("x", Target("bound", 1.04), 1.04, [1], 1.04, True),
        ("x", Target("bound", 1.04), 1.041, [2], 1.041, False),
        ("GB/s", Target("bound", 15), 15, [], 15, True),
        ("GB/s", Target("bound", 15), 14, [], 14, False),
    ],
)
def test_verdict(unit, target, ours, peers, value, met):
    cells = [cell("cudamem", "subject", ours), *(cell("other", "peer", p) for p in peers)]
    (verdict,) = judge(row_with(target, unit), cells)
    assert verdict.value == pytest.approx(value)
    assert verdict.met is met


def test_verdict_takes_medians_of_the_named_cells_only():
    cells = [
        cell("cudamem", "subject", 1, 10, 500),
        cell("chosen", "peer", 20, 30, 9000),
        cell("faster", "peer", 1),
        cell("chosen", "peer", 1, row="another"),
    ]
    (verdict,) = judge(row_with(Target("speedup", 1, "chosen")), cells)
    assert (verdict.value, verdict.reference) == (3, "chosen")


@pytest.mark.parametrize(
    ("target", "value"), [(Target("speedup", 2), 2), (Target("rounded", 0), -10)]
)
def test_paired_cells_are_judged_round_by_round(target, value):
    cells = [
        cell("cudamem", "subject", 10, 10, 17, 17, 17),
        cell("best by median", "peer", 21, 21, 18, 18, 90, paired=True),
        cell("best by round", "peer", 20, 20, 34, 34, 22, paired=True),
    ]
    (verdict,) = judge(row_with(target), cells)
    assert (verdict.value, verdict.reference) == (value, "best by round")


def test_a_faster_extra_earns_a_second_verdict():
    row = row_with(Target("speedup", 4))
    cells = [cell("cudamem", "subject", 10), cell("a", "peer", 50), cell("b", "shown", 1)]
    assert [v.met for v in judge(row, [*cells, cell("c", "extra", 60)])] == [True]
    assert [v.met for v in judge(row, [*cells, cell("c", "extra", 20)])] == [True, False]


def test_a_missing_figure_is_never_met():
    row = row_with(Target("speedup", 1))
    ours, failed = cell("cudamem", "subject", 1), cell("a", "peer", error="crashed")
    assert judge(row, [ours, failed])[0].met is None
    assert judge(row, [cell("cudamem", "subject", error="x"), cell("a", "peer", 1)])[0].met is None
    assert judge(row, [ours, failed, cell("b", "peer", 2)])[0].incomplete


@pytest.mark.parametrize("needed", [*CAPS, None])
def test_smallest_cap(needed):
    assert smallest_cap(lambda cap: needed is not None and cap >= needed) == needed


def test_one_wrong_byte_is_found():
    data = checks.randomise(np.empty(20_000_001, np.uint8))
    copy = data.copy()
    checks.expect_host(copy, data)
    copy[-1] ^= 1
    with pytest.raises(WrongBytesError, match="from 20000000"):
        checks.expect_host(copy, data)


@pytest.mark.parametrize(
    ("extra", "failed"),
    [
        (cell("a", "peer", 1), False),
        (cell("a", "peer", error="crashed"), False),
        (cell("a", "peer", error="differs", wrong_bytes=True), True),
        (cell("cudamem", "shown", error="crashed"), True),
    ],
)
def test_what_fails_a_run(extra, failed):
    results = Results(MACHINE, {"group": [row_with(Target("speedup", 4))]})
    results.add({"cudamem": "1"}, [cell("cudamem", "subject", 10), extra], 0)
    assert results.failed() is failed


def test_table_and_json(tmp_path):
    results = Results(MACHINE, {"group": [row_with(Target("speedup", 4))]})
    results.add({"cudamem": "1"}, [cell("cudamem", "subject", 90, 100, 130)], 1)
    results.add({"a": "2"}, [cell("a", "peer", 300)], 2)
    results.add({"b": "3"}, [cell("b", "peer", error="crashed")], 3)
    assert "3.00x a (>=4) MISSED" in table.render(results.document())
    assert "b failed in row: crashed" in table.render(results.document())

    documents.write(tmp_path / "out.json", results.document())
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["format_version"] == documents.FORMAT_VERSION
    assert saved["libraries"] == {"cudamem": "1", "a": "2", "b": "3"}
    (row,) = saved["rows"]
    assert [row["cells"][0][key] for key in ("min", "median", "max")] == [90, 100, 130]
    assert row["verdicts"][0]["met"] is False


def test_a_failing_case_costs_only_its_own_cell(tmp_path):
    script = f"""
        import json, os, signal, sys, time
        sys.path.insert(0, {str(BENCH)!r})
        from suite.libraries.base import Library
        from suite.model import Case, Cell, WrongBytesError
        from suite.runner import run_cases

        class Peer(Library):
            name = "peer"
            def start(self):
                pass

        def wrong():
            raise WrongBytesError("differs")

        measures = dict(
            raises=lambda: 1 / 0,
            dies=lambda: os.kill(os.getpid(), signal.SIGKILL),
            hangs=lambda: time.sleep(60),
            wrong=wrong,
            works=lambda: [Cell("works", "peer", "", "peer", [1.0])],
        )
        cases = [Case((name,), measure) for name, measure in measures.items()]
        cells = [cell for cells in run_cases(Peer(), cases, 2) for cell in cells]
        print(json.dumps([(c.row, c.error, c.wrong_bytes) for c in cells]))
    """
    result = python("-c", textwrap.dedent(script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [
        ["raises", "ZeroDivisionError: division by zero", False],
        ["dies", "the process died: Killed", False],
        ["hangs", "no answer within 2 s", False],
        ["wrong", "WrongBytesError: differs", True],
        ["works", "", False],
    ]


def run_with_peers(tmp_path, statement="1", load="pass", only=("allocate", "dlpack", "pin")):
    """Run cudamem and two stand-in peers; return the cells of the calls, and who was imported."""
    script = f"""
        import json, os, signal, sys
        sys.path.insert(0, {str(BENCH)!r})
        from run import select
        from suite import runner
        from suite.libraries.base import Way
        from suite.libraries.cudamem import Cudamem
        from suite.model import Settings

        class Peer(Cudamem):
            name, role = "peer", "peer"
            ways = (Way("allocate", "1"), Way("dlpack", {statement!r}, setup="calls = []"))
            def names(self):
                return dict(super().names(), os=os, signal=signal)

        class Slow(Cudamem):
            name, role, slow_import, loaded = "slow", "peer", True, False
            def load(self):
                if not self.loaded:
                    print("importing slow", file=sys.stderr)
                    {load}
                self.loaded = True
                return super().load()

        settings = Settings(smoke=True)
        results = runner.run([Cudamem(), Slow(), Peer()], select(settings, {only!r}), settings)
        cells = [c for _, cells in results for c in cells if c.row in ("allocate", "dlpack")]
        print(json.dumps([
            (c.row, c.library, c.error or ("paired" if c.paired else "apart"))
            for c in cells if not c.variant
        ]))
    """
    result = python("-c", textwrap.dedent(script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    cells = json.loads(result.stdout)
    assert len(cells) == 6
    outcomes = {(row, name): outcome for row, name, outcome in cells if outcome != "paired"}
    return outcomes, result.stderr.splitlines().count("importing slow")


@pytest.mark.parametrize("others", [(), ("pin",)])
def test_calls_share_a_process_and_a_slow_import(others, tmp_path):
    assert run_with_peers(tmp_path, only=("allocate", "dlpack", *others)) == ({}, 1)


@pytest.mark.parametrize("statement", ["1 / 0", "calls.append(1) or 1 / (len(calls) - 3)"])
def test_a_call_that_raises_costs_only_its_own_cell(statement, tmp_path):
    outcomes, _ = run_with_peers(tmp_path, statement)
    assert outcomes == {("dlpack", "peer"): "ZeroDivisionError: division by zero"}


def test_calls_are_measured_apart_once_the_shared_process_dies(tmp_path):
    outcomes, _ = run_with_peers(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)")
    assert outcomes == {("dlpack", "slow"): "apart", ("dlpack", "peer"): "the process died: Killed"}


def test_the_rest_share_a_process_when_an_import_fails(tmp_path):
    outcomes, _ = run_with_peers(tmp_path, load="raise ImportError('broken')")
    assert outcomes == {(row, "slow"): "ImportError: broken" for row in ("allocate", "dlpack")}


def run_dropin(tmp_path, ours="pass", theirs="pass"):
    """Run a stand-in program, with a statement in its third round; return cells and the turns."""
    script = f"""
        import json, os, signal, sys, time
        sys.path.insert(0, {str(BENCH)!r})
        import cudamem as cm
        from run import select
        from suite import runner
        from suite.groups import dropin
        from suite.libraries.cupy import Cupy
        from suite.model import Settings
        from suite.programs.base import Program

        installed = []
        cm.install = installed.append

        class Peer(Cupy):
            module = "json"

        class StandIn(Program):
            tolerance = 0.01
            def step(self, index):
                self.values = [1.0, index]
                self.buffer = cm.DeviceBuffer(100)
                with open("turns", "a") as log:
                    print(index, installed == ["cupy"], *os.sched_getaffinity(0), file=log)
                if index == 2:
                    exec({ours!r} if installed else {theirs!r})
            def time(self, index):
                super().time(index)
                return index / 1000
            def results(self):
                return self.values
            def reserved(self):
                return 3 * 2**20

        dropin.Work.make = lambda work: StandIn()
        dropin._PROGRAM_WINDOW = 0
        settings = Settings(timeout=3)
        results = runner.run([Peer()], select(settings, ["cupy_program"]), settings)
        print(json.dumps([vars(cell) for _, cells in results for cell in cells]))
    """
    result = python("-c", textwrap.dedent(script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    cells = {(c["row"], c["library"]): Cell(**c) for c in json.loads(result.stdout)}
    assert len(cells) == 4
    return cells, (tmp_path / "turns").read_text().splitlines()


def test_allocators_take_turns_on_one_cpu(tmp_path):
    cells, turns = run_dropin(tmp_path, ours="self.values[0] = 1.005")
    cpu = max(os.sched_getaffinity(0))
    assert turns == [f"{index} {ours} {cpu}" for index in range(18) for ours in (False, True)]
    for library in ("cupy", "cudamem"):
        assert cells["cupy_program", library].samples == pytest.approx(range(3, 18))
        assert cells["cupy_program", library].paired
    assert cells["cupy_program_reserved", "cupy"].samples == [3]
    assert cells["cupy_program_reserved", "cudamem"].median > 0


@pytest.mark.parametrize(
    ("who", "statement", "error", "wrong"),
    [
        ("ours", "1 / 0", "ZeroDivisionError: division by zero", False),
        ("theirs", "1 / 0", "ZeroDivisionError: division by zero", False),
        ("ours", "os.kill(os.getpid(), signal.SIGKILL)", "the process died: Killed", False),
        ("ours", "time.sleep(60)", "no answer within 3 s", False),
        ("ours", "self.values[1] = 2.1", "in round 2, result 1 is 2.1, not 2", True),
        ("ours", "self.values[0] = float('nan')", "in round 2, result 0 is nan, not 1", True),
        ("ours", "self.values.pop()", "in round 2, 1 results, not 2", True),
    ],
)
def test_a_failing_allocator_costs_only_its_own_cells(who, statement, error, wrong, tmp_path):
    cells, _ = run_dropin(tmp_path, **{who: statement})
    failed, other = ("cudamem", "cupy") if who == "ours" else ("cupy", "cudamem")
    for row, count in (("cupy_program", 15), ("cupy_program_reserved", 1)):
        bad, good = cells[row, failed], cells[row, other]
        assert (bad.error, bad.wrong_bytes, bad.samples) == (error, wrong, [])
        assert (good.error, len(good.samples)) == ("", count)


def test_smoke_run_covers_every_row_and_gives_no_figures(tmp_path):
    trace = tmp_path / "mine.csv"
    trace.write_text("op,id,nbytes\nalloc,a,4096\nalloc,b,100000\nfree,a,4096\n")
    listing = python(BENCH / "run.py", "--list", "--trace", trace, cwd=tmp_path).stdout
    rows = [line.split()[0] for line in listing.splitlines() if line.startswith(" ")]
    assert {"allocate", "footprint_llm_train", "footprint_mine"} <= set(rows)

    result = python(BENCH / "run.py", "--smoke", "--trace", trace, "--scratch", ".", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(tmp_path.iterdir()) == [trace]
    plain = re.sub(r", (driver|read)|driver, ", "", result.stdout)
    lines = [line.split() for line in plain.splitlines()]
    groups = ("saving", "restoring", "dropin", "memory", "untouched", "copies")
    need_peers = {row.name for name in groups for row in GROUPS[name].rows(Settings())}
    assert lines == [
        [row, "not", "run"] if row in need_peers else [row, "ok", "cudamem"] for row in rows
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "calls"], "the simulator gives no speed figures"),
        (["--smoke", "--json", "out.json"], "no figures to save"),
        (["--only", "nonsense"], "no such group or row: nonsense"),
        (["--scratch", "absent"], "there is no folder absent"),
        (["--trace", "absent.csv"], "no trace file absent.csv"),
    ],
)
def test_refusals(arguments, message, tmp_path):
    result = python(BENCH / "run.py", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "out.json").exists()
