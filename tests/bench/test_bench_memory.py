"""The benchmark's memory group, and its rows for sleeping, with stand-ins for the peers."""

import json
import textwrap

import pytest
from support.bench import BENCH, python


def run_training(tmp_path, ours="pass"):
    """Run a stand-in that takes 64 MiB for a moment; return the cells, and what happened."""
    script = f"""
        import json, sys, time
        sys.path.insert(0, {str(BENCH)!r})
        import cudamem as cm
        from run import select
        from suite import driver, runner
        from suite.groups import memory
        from suite.libraries.base import Library, Pool
        from suite.model import Settings
        from suite.programs.base import Program

        allocator = ["default"]
        cm.install = lambda name: allocator.append("cudamem")

        def log(event):
            with open("log", "a") as file:
                print(allocator[-1], event, file=file)

        class Peer(Library):
            name, module = "torch", "json"
            def pool(self, variant, cap):
                allocator.append(variant)
                return Pool(None, lambda: 1, None)

        class StandIn(Program):
            def __init__(self, *names):
                log("starts")
            def step(self, index):
                self.values, self.size = [1.0], 100
                address = driver.fetch("cuMemAlloc_v2", 64 * 2**20)
                time.sleep(0.2)
                driver.call("cuMemFree_v2", address)
                if allocator[-1] == "cudamem":
                    exec({ours!r})
                    self.buffer = self.size and cm.DeviceBuffer(self.size)
                log("ends")
            def results(self):
                return self.values

        memory.make_program = StandIn
        settings = Settings()
        results = runner.run([Peer()], select(settings, ["large_training"]), settings)
        print(json.dumps({{cell.name: vars(cell) for _, cells in results for cell in cells}}))
    """
    result = python("-c", textwrap.dedent(script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), (tmp_path / "log").read_text().splitlines()


def test_allocators_run_one_by_one_and_a_passing_peak_counts(tmp_path):
    cells, log = run_training(tmp_path)
    allocators = ("default", "expandable", "cudamem")
    assert log == [f"{name} {event}" for name in allocators for event in ("starts", "ends")]
    assert list(cells) == ["torch default", "torch expandable", "cudamem"]
    assert [cell["samples"] for cell in cells.values()] == [[1 / 16]] * 3


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("self.values = [2.0]", "in round 0, result 0 is 2, not 1"),
        ("self.size = 0", "RuntimeError: the program took nothing from cudamem's pool"),
    ],
)
def test_no_figure_for_other_results_or_another_allocator(statement, error, tmp_path):
    cells, _ = run_training(tmp_path, statement)
    assert (cells["cudamem"]["error"], cells["cudamem"]["samples"]) == (error, [])
    assert cells["torch expandable"]["samples"]


def test_bytes_that_are_lost_in_sleep_are_noticed(tmp_path):
    script = f"""
        import json, sys
        from dataclasses import replace
        sys.path.insert(0, {str(BENCH)!r})
        from run import select
        from suite import runner
        from suite.libraries.cudamem import Cudamem
        from suite.model import Settings

        class Forgetful(Cudamem):
            name, role = "forgetful", "peer"
            ways = [replace(way, statement="pool.sleep(keep=False)") for way in Cudamem.ways]

        settings = Settings(smoke=True)
        results = runner.run([Cudamem(), Forgetful()], select(settings, ["wake_pinned"]), settings)
        cells = [cell for _, cells in results for cell in cells if cell.row == "wake_pinned"]
        print(json.dumps({{cell.name: cell.wrong_bytes for cell in cells}}))
    """
    result = python("-c", textwrap.dedent(script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {"cudamem": False, "driver link": False, "forgetful": True}
