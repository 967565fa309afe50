"""The benchmark's untouched programs and libraries' own copies, with stand-ins for the peers."""

import json
import os
import textwrap

import pytest
from support.bench import BENCH, importable, python

with importable():
    from suite import files, machine

PRELUDE = f"""
import json, os, sys
sys.path.insert(0, {str(BENCH)!r})
import cudamem as cm
from run import select
from suite import runner
from suite.groups import untouched
from suite.libraries.base import Way
from suite.libraries.cudamem import Cudamem
from suite.model import Settings
from suite.programs.base import Program
from suite.report import Results

installed = []
cm.install = lambda *names: installed.append(names)

def log(*words):
    with open("log", "a") as file:
        print(*words, installed, len(os.sched_getaffinity(0)), file=file)

def measure(library, name, settings):
    results = Results(dict(), select(settings, [name]))
    for versions, cells in runner.run([library], results.rows, settings):
        results.add(versions, cells, 0)
    print(json.dumps(dict((row["name"], row) for row in results.document()["rows"])))
"""


def run(tmp_path, script):
    result = python("-c", PRELUDE + textwrap.dedent(script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), (tmp_path / "log").read_text().splitlines()


def run_program(tmp_path, row, ours="1.0"):
    """Run a stand-in that takes a quarter of the time under cudamem, where it gives `ours`."""
    script = f"""
        class Peer(Cudamem):
            name = "torch"

        class StandIn(Program):
            def __init__(self, *arguments):
                self.buffer = cm.DeviceBuffer(100)
            def time(self, index):
                log(index)
                return 0.25 if installed else 1
            def results(self):
                return [{ours} if installed else 1.0]

        untouched.make_program = StandIn
        measure(Peer(), {row!r}, Settings(smoke=True))
    """
    rows, log = run(tmp_path, script)
    return rows[row], log


def test_the_sides_take_turns_on_all_cpus_after_a_bare_install(tmp_path):
    row, log = run_program(tmp_path, "run_cuda_many")
    cpus = len(os.sched_getaffinity(0))
    assert log == [f"{index} {names} {cpus}" for index in range(3) for names in ([], [()])]
    theirs, ours, link = row["cells"]
    assert (theirs["median"], ours["median"]) == pytest.approx((4.295, 17.18), rel=1e-3)
    assert (link["variant"], link["error"], link["count"]) == ("link", "", 2)
    assert [(v["reference"], v["met"]) for v in row["verdicts"]] == [
        ("driver link", None),
        ("torch", True),
    ]


def test_a_program_with_other_results_gets_no_figure(tmp_path):
    row, _ = run_program(tmp_path, "run_resnet", ours="1.0000001")
    assert [(cell["wrong_bytes"], cell["median"]) for cell in row["cells"]] == [
        (False, 1000),
        (True, None),
    ]


def run_copies(tmp_path, upload="DeviceBuffer.from_host(a)", download="buf.to_host()"):
    script = f"""
        class Peer(Cudamem):
            name = "numba"
            ways = (
                Way("own_upload", {upload!r}, "to_device", setup="log('up', a.size)"),
                Way("own_download", {download!r}, "to_host", setup="log('down', a.size)"),
            )
            def names(self):
                return dict(super().names(), log=log, installed=installed)

        measure(Peer(), "copies_*numba*", Settings(smoke=True))
    """
    return run(tmp_path, script)


def test_every_size_of_copy_is_timed_on_both_sides(tmp_path):
    rows, log = run_copies(tmp_path)
    assert len(rows) == 32
    for row in rows.values():
        cells = [(cell["library"], cell["count"], cell["paired"]) for cell in row["cells"]]
        assert cells == [("numba", 1, True), ("cudamem", 1, True)]
    cpus = len(os.sched_getaffinity(0)), len(machine.one_cpu_per_core()[-2:])
    assert [line for line in log if line.startswith("down 16384 ")] == [
        f"down 16384 {names} {count}" for count in cpus for names in ([], [()])
    ]


@pytest.mark.parametrize(
    "fault",
    [
        {"upload": "DeviceBuffer(a.size) if installed else DeviceBuffer.from_host(a)"},
        {"download": "a if installed and a.size == 65536 else buf.to_host()"},
    ],
)
def test_a_copy_that_does_nothing_is_noticed(fault, tmp_path):
    rows, _ = run_copies(tmp_path, **fault)
    cells = rows["copies_numba_to_host_64kib"]["cells"]
    assert [(cell["wrong_bytes"], cell["count"]) for cell in cells] == [(False, 1), (True, 0)]


def test_the_checkpoint_is_valid_and_is_removed(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    with (
        files.llama_checkpoint(tmp_path / "llama", layers=0) as folder,
        safetensors.safe_open(folder / "model.safetensors", "numpy") as file,
    ):
        assert file.keys() == ["model.embed_tokens.weight", "model.norm.weight"]
    assert not list(tmp_path.iterdir())
