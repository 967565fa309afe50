"""The benchmark's data files, its checks of a loader, and libraries that depend on others."""

import functools
import json
import os
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support.bench import BENCH, importable, python

with importable():
    from suite import checks, files, machine, report
    from suite.groups.data import epochs
    from suite.model import MIB, Cell, WrongBytesError


def test_a_file_is_made_once_and_its_rows_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", 8192)
    first = np.load(files.npy(tmp_path / "a.npy", (9, 4096)))
    assert len(set(epochs.RowFinder.keys(first))) == 9
    assert np.array_equal(
        files.tail(files.npy(tmp_path / "a.npy", (9, 4096)), 9 * 4096), first.flat
    )


def test_the_safetensors_package_reads_the_checkpoint(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    path = files.safetensors(tmp_path / "model", ["a", "b"], 32768)
    tensors = dict(safetensors.deserialize(path.read_bytes()))
    assert tensors["a"]["data"] + tensors["b"]["data"] == files.tail(path, 32768).tobytes()


def test_a_file_that_stays_cached_is_not_called_cold(tmp_path):
    path = files.npy(tmp_path / "a.npy", (MIB,))
    mapped = files.tail(path, MIB)
    mapped.sum()  # mapped pages cannot be dropped
    assert not files.evict(path)


def test_a_mapped_file_is_not_the_loaders_memory(tmp_path, monkeypatch):
    path = files.npy(tmp_path / "a.npy", (32 * MIB,))
    mapped = files.tail(path, 32 * MIB)
    mapped.max()
    # One look for both sums, since a look itself can take megabytes.
    monkeypatch.setattr(Path, "read_text", functools.cache(Path.read_text))
    with_it = machine.resident_bytes_outside(tmp_path / "another")
    assert with_it - machine.resident_bytes_outside(path) == pytest.approx(32 * MIB, rel=0.01)


def repeat_a_row(batches):
    batches[1, 0] = batches[2, 0]


def damage_a_start(batches):
    batches[1, 3, 0] ^= 1


def damage_an_end(batches):
    batches[-1, 3, -1] ^= 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [(repeat_a_row, "twice"), (damage_a_start, "not in the data"), (damage_an_end, "wrong bytes")],
)
def test_a_faulty_epoch_is_noticed(fault, message):
    rows = checks.randomise(np.empty(160 * 32, np.uint8)).reshape(160, 32)
    batches = np.random.default_rng(0).permutation(rows).reshape(20, 8, 32)
    epochs.check_rows(batches, rows, 20)
    fault(batches)
    with pytest.raises(WrongBytesError, match=message):
        epochs.check_rows(batches, rows, 20)


def test_an_unshuffled_epoch_is_noticed():
    rows = checks.randomise(np.empty(160 * 32, np.uint8)).reshape(160, 32)
    with pytest.raises(WrongBytesError, match="not shuffled"):
        epochs.check_rows(rows.reshape(20, 8, 32), rows, 20)


@pytest.mark.parametrize("chosen", ["Guests(), Host(), Absent()", "Guests(), Absent()"])
def test_guests_run_once_and_fail_alone(chosen, tmp_path):
    script = f"""
        import json, pathlib, sys
        sys.path.insert(0, {str(BENCH)!r})
        from run import select
        from suite import runner
        from suite.libraries.base import Guest, Way
        from suite.libraries.cudamem import Cudamem
        from suite.model import Settings

        LOAD = "cudamem.DeviceBuffer.from_host(numpy.load(path){{}})"

        class Host(Cudamem):
            name, role = "host", "peer"
            ways = (Way("load_npy", LOAD.format(""), setup="import cudamem, numpy"),)

        class Guests(Guest):
            name, module, host = "guest", "cudamem", Host()
            ways = [
                Way("load_npy", LOAD.format(change), change, setup="import numpy")
                for change in ("[::-1]", "[1:]", "")
            ]

        class Absent(Guests):
            name, ways = "absent", Host.ways
            def start(self):
                raise ImportError("broken")

        settings = Settings(smoke=True, scratch=pathlib.Path.cwd())
        results = runner.run([{chosen}], select(settings, ["load_npy"]), settings)
        cells = [c for _, cells in results for c in cells if c.library != "host"]
        print(json.dumps([(c.name, c.error.split(":")[0]) for c in cells]))
    """
    result = python("-c", textwrap.dedent(script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [
        ["guest [::-1]", "WrongBytesError"],
        ["guest [1:]", "WrongBytesError"],
        ["guest", ""],
        ["absent", "ImportError"],
    ]


def run_with_a_rival(tmp_path, statement, start="pass"):
    """Load a file with cudamem and a stand-in for KvikIO; return the cells, verdicts and turns."""
    script = f"""
        import json, os, pathlib, sys
        sys.path.insert(0, {str(BENCH)!r})
        from run import select
        from suite import report, runner
        from suite.groups.data import loading
        from suite.libraries.base import Way
        from suite.libraries.cudamem import Cudamem
        from suite.model import Settings

        class Rival(Cudamem):
            name, role = "kvikio", "peer"
            ways = (
                Way("load_npy", "cm.load(path)", "plain"),
                Way("load_npy", {statement!r}, "other", "extra", "import numpy"),
            )
            def start(self):
                {start}
                super().start()

        def logged(self, index=None, time=loading._Load.time):
            if index is not None:
                with open("turns", "a") as log:
                    print(index, self._library.name, len(os.sched_getaffinity(0)), file=log)
            return time(self)

        loading._Load.time = logged
        settings = Settings(smoke=True, scratch=pathlib.Path.cwd())
        results = report.Results({{}}, select(settings, ["load_npy"]))
        for versions, cells in runner.run([Cudamem(), Rival()], results.rows, settings):
            results.add(versions, cells, 0)
        print(json.dumps(results.document()["rows"][0]))
    """
    result = python("-c", textwrap.dedent(script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    row = json.loads(result.stdout)
    cells = {f"{cell['library']} {cell['variant']}".strip(): cell for cell in row["cells"]}
    assert list(cells) == ["cudamem", "driver link", "kvikio plain", "kvikio other"]
    assert len(row["cells"]) == len(cells)
    return cells, row["verdicts"], (tmp_path / "turns").read_text().splitlines()


def test_file_readers_take_turns_on_all_cpus(tmp_path):
    cells, verdicts, turns = run_with_a_rival(tmp_path, "cm.load(path)")
    cpus, order = len(os.sched_getaffinity(0)), ("cudamem", "kvikio", "kvikio")
    assert turns == [f"{index} {name} {cpus}" for index in range(3) for name in order]
    assert [(cell["paired"], cell["count"]) for cell in cells.values()] == [(True, 2)] * 4
    assert [cell["role"] for cell in cells.values()] == ["subject", "limit", "peer", "extra"]
    assert (verdicts[0]["reference"], verdicts[-1]["reference"]) == ("kvikio plain", "driver link")


def test_a_reader_that_takes_turns_has_its_bytes_checked(tmp_path):
    cells, _, _ = run_with_a_rival(tmp_path, "DeviceBuffer.from_host(numpy.load(path)[::-1])")
    assert [cell["wrong_bytes"] for cell in cells.values()] == [False, False, False, True]
    assert [cell["count"] for cell in cells.values()] == [2, 2, 2, 0]


def test_a_rival_that_cannot_start_costs_only_its_own_cells(tmp_path):
    cells, verdicts, _ = run_with_a_rival(tmp_path, "None", start="raise ImportError('broken')")
    assert [cell["error"] for cell in cells.values()] == ["", "", *["ImportError: broken"] * 2]
    assert [verdict["incomplete"] for verdict in verdicts] == [True, False]


def test_a_figure_taken_again_does_not_hide_an_error():
    results = report.Results({}, {})
    results.add({}, [Cell("row", "cudamem", "", "subject", error="broken")], 1)
    results.add({}, [Cell("row", "cudamem", "", "subject", [1.0])], 2)
    assert results.failed()
