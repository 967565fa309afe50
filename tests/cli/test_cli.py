"""The `cudamem` command."""

import gzip
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import MIB, run_python

import cudamem as cm
from cudamem.cli.main import main
from cudamem.cli.plot import history

NO_DRIVER = "./no-such-driver.so"
PNG = b"\x89PNG"


def command(*arguments, **env):
    return run_python("-m", "cudamem", *arguments, **env)


@pytest.fixture
def call(capsys):
    """Runs a command that must succeed in this process, and returns what it printed."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        output, errors = capsys.readouterr()
        assert (status, errors) == (0, "")
        return output

    return run


@pytest.fixture
def complaint(capsys):
    """Runs a command that must fail in this process, and returns its one line."""

    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


class TestUsage:
    def test_version_needs_no_driver(self):
        done = command("--version", CUDAMEM_DRIVER=NO_DRIVER)
        assert (done.returncode, done.stdout) == (0, f"cudamem {cm.__version__}\n")

    @pytest.mark.parametrize("arguments", [[], ["dance"], ["plot"], ["info", "extra"]])
    def test_a_wrong_command_line_prints_the_usage(self, arguments, capsys):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert "usage: cudamem" in capsys.readouterr().err


class TestInfo:
    def test_describes_the_driver_and_the_device(self, call):
        output = call("info")
        assert f"CUDA {cm.driver_version() // 1000}." in output
        assert f"Device 0: {cm.Device(0).name}" in output
        assert "virtual memory" in output
        assert ("simulator" in output) == cm.testing.is_simulated()

    def test_having_no_driver_is_a_finding(self):
        done = command("info", CUDAMEM_DRIVER=NO_DRIVER)
        assert (done.returncode, done.stderr) == (0, "")
        assert "Driver: none" in done.stdout
        assert "CUDAMEM_DRIVER=sim" in done.stdout

    @pytest.mark.sim
    def test_lists_every_device_and_what_it_lacks(self):
        done = command("info", CUDAMEM_SIM_DEVICES=2, CUDAMEM_SIM_VMM=0, CUDAMEM_SIM_MEMORY="8GiB")
        assert "Device 1:" in done.stdout
        assert done.stdout.count("lacks: virtual memory") == done.stdout.count("of 8.00 GiB") == 2

    @pytest.mark.sim
    def test_goes_on_when_the_memory_cannot_be_read(self, call):
        with cm.testing.fail("cuMemGetInfo"):
            assert "unknown" in call("info")

    def test_a_bad_variable_is_named(self, complaint, monkeypatch):
        monkeypatch.setenv("CUDAMEM_THREADS", "many")
        assert "CUDAMEM_THREADS" in complaint("info")


AWKWARD = {
    "plain": np.arange(3 * MIB, dtype="float32"),
    "fortran": np.asfortranarray(np.arange(60.0).reshape(3, 4, 5)),
    "big-endian": np.arange(5, dtype=">i4"),
    "nan": np.array([np.nan, -0.0, np.inf], "float16"),
    "0-d": np.array(1 + 2j),
    "empty": np.empty((0, 3)),
    "empty-rows": np.empty((3, 0)),
    "bool": np.array([True, False]),
    "text": np.array(["a", "long"], ">U4"),
    "dates": np.array(["2024-02-29", "NaT"], "datetime64[D]"),
    "long-double": np.arange(3, dtype=np.longdouble),
    "padded": np.ones(3, np.dtype([("a", "u1"), ("b", ">f8", 2), ("c", "S3")], align=True)),
}


class TestDemo:
    def test_runs_on_generated_data(self):
        done = command("demo")
        assert done.returncode == 0, done.stderr
        assert "download: ok" in done.stdout
        assert "fill: ok" in done.stdout
        assert ("GB/s" in done.stdout) != cm.testing.is_simulated()

    @pytest.mark.sim
    def test_without_a_gpu_says_so_and_prints_no_rates(self):
        done = command("demo", CUDAMEM_DRIVER=NO_DRIVER)
        assert (done.returncode, done.stderr) == (0, "")
        assert "No GPU" in done.stdout
        assert "fill: ok" in done.stdout
        assert "GB/s" not in done.stdout

    @pytest.mark.gpu
    def test_hands_the_data_to_cupy(self, call, tmp_path):
        pytest.importorskip("cupy")
        np.save(tmp_path / "data.npy", AWKWARD["plain"])
        assert "CuPy inverts every byte in place: ok" in call("demo", tmp_path / "data.npy")

    @pytest.mark.parametrize("array", AWKWARD.values(), ids=AWKWARD)
    def test_takes_any_array_and_leaves_the_file_alone(self, call, tmp_path, array):
        path = tmp_path / "my données.npy"
        np.save(path, array)
        before = path.read_bytes()
        output = call("demo", path)
        assert str(array.shape) in output
        assert "download: ok" in output
        assert "fill: ok" in output
        assert path.read_bytes() == before

    @pytest.mark.parametrize(
        "write",
        [
            lambda file: None,
            lambda file: file.write(b"1,2,3\n4,5,6\n"),
            lambda file: file.write(b"\x93NUMPY\x01\x00\x08\x00{'descr'"),
            lambda file: file.write(b"\x93NUMPY\x01\x00\x08\x00{'a': 1}"),
            lambda file: np.savez(file, a=np.arange(3)),
            lambda file: np.save(file, np.array([{}], object)),
            lambda file: np.save(file, np.empty(3, "V0")),
            lambda file: (np.save(file, np.arange(100)), file.truncate(file.tell() - 1)),
        ],
        ids=["empty", "csv", "cut-header", "bad-header", "npz", "objects", "no-size", "cut"],
    )
    def test_a_file_that_it_cannot_use_is_named(self, complaint, tmp_path, write):
        with open(tmp_path / "odd.npy", "wb") as file:
            write(file)
        assert "odd.npy" in complaint("demo", tmp_path / "odd.npy")

    def test_a_missing_file_or_a_folder_is_named(self, complaint, tmp_path):
        assert "missing.npy" in complaint("demo", tmp_path / "missing.npy")
        assert tmp_path.name in complaint("demo", tmp_path)

    @pytest.mark.sim
    def test_running_out_of_memory_is_explained(self):
        done = command("demo", CUDAMEM_MAX_SIZE="1MiB")
        assert done.returncode == 1
        assert done.stderr.startswith("cudamem: Out of memory")


class TestPlot:
    @pytest.fixture(autouse=True)
    def _matplotlib(self):
        pytest.importorskip("matplotlib")

    @pytest.fixture
    def trace(self, pool, tmp_path):
        with pool.record(tmp_path / "run.csv.gz"), pool.allocate(4 * MIB, owner="weights"):
            for size in (MIB, 2 * MIB):
                pool.allocate(size, owner="_scratch").close()
        return tmp_path / "run.csv.gz"

    def test_the_curves_are_each_owners_bytes(self, trace, pool):
        past = history(str(trace))
        assert {owner: (curve / MIB).tolist() for owner, curve in past.used.items()} == {
            "weights": [4, 4, 4, 4, 4, 0],
            "_scratch": [0, 1, 0, 2, 0, 0],
        }
        assert past.reserved.max() == pool.stats().reserved_high

    def test_small_owners_are_gathered_and_nothing_is_lost(self, tmp_path):
        rows = "".join(f"alloc,{n},{n},owner {n}\n" for n in range(1, 41))
        (tmp_path / "many.csv").write_text("op,id,nbytes,owner\n" + rows)
        used = history(str(tmp_path / "many.csv")).used
        assert len(used) < 15
        assert "owner 40" in used
        assert sum(curve[-1] for curve in used.values()) == sum(range(41))

    @pytest.mark.sim  # for no reason but the time that a GPU run has
    def test_needs_no_driver_and_writes_beside_the_trace(self, trace):
        done = command("plot", trace, CUDAMEM_DRIVER=NO_DRIVER)
        assert done.returncode == 0, done.stderr
        assert trace.with_name("run.png").read_bytes().startswith(PNG)

    @pytest.mark.parametrize("name", ["picture.png", "picture"])
    def test_the_file_that_it_names_is_the_one_written(self, call, trace, tmp_path, name):
        output = call("plot", trace, "-o", tmp_path / name)
        assert Path(output.removeprefix("Wrote ").strip()).read_bytes().startswith(PNG)

    @pytest.mark.parametrize(
        "rows",
        ["alloc,0,0", r"alloc,0,5,$\nothing$", "\n".join(f"alloc,{n},9" for n in range(10_000))],
        ids=["no-bytes", "dollar-signs", "long"],
    )
    def test_draws_odd_traces(self, call, tmp_path, rows):
        (tmp_path / "odd.gz").write_bytes(gzip.compress(f"op,id,nbytes,owner\n{rows}".encode()))
        call("plot", tmp_path / "odd.gz")
        assert (tmp_path / "odd.png").read_bytes().startswith(PNG)

    @pytest.mark.parametrize(
        ("text", "message"),
        [("op,id,nbytes\n", "no allocations"), ("op,id,nbytes\nalloc,0,1\nalloc,1,x\n", "line 3")],
    )
    def test_a_bad_trace_draws_nothing(self, complaint, tmp_path, text, message):
        (tmp_path / "bad.csv").write_text(text)
        assert message in complaint("plot", tmp_path / "bad.csv")
        assert not (tmp_path / "bad.png").exists()

    def test_a_bad_output_is_named(self, complaint, trace, tmp_path):
        assert "nowhere" in complaint("plot", trace, "-o", tmp_path / "nowhere" / "a.png")
        assert "docx" in complaint("plot", trace, "-o", tmp_path / "a.docx")

    @pytest.mark.parametrize(
        "owner", [lambda n: f"owner {n}", lambda n: "x" * 20_000 * (n == 0)], ids=["many", "long"]
    )
    def test_memory_is_linear_whatever_the_owners(self, tmp_path, owner):
        rows = "".join(f"alloc,{n},8,{owner(n)}\n" for n in range(3000))
        (tmp_path / "wide.csv").write_text("op,id,nbytes,owner\n" + rows)
        tracemalloc.start()
        try:
            used = history(str(tmp_path / "wide.csv")).used
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert sum(curve[-1] for curve in used.values()) == 8 * 3000
        assert peak < 8 * MIB

    @pytest.mark.parametrize("name", ["a.png", "a.svg", "a.svgz", "a.pdf", "a.eps", "a.JPG"])
    def test_replaces_only_a_picture_of_the_same_kind(self, call, complaint, trace, name):
        output = trace.with_name(name)
        for content in (b"my notes", b"GIF89a"):
            output.write_bytes(content)
            assert name in complaint("plot", trace, "-o", output)
            assert output.read_bytes() == content
        output.write_bytes(b"")
        for _ in range(2):
            assert call("plot", trace, "-o", output) == f"Wrote {output}\n"

    def test_never_replaces_its_input(self, complaint, trace):
        content = trace.read_bytes()
        trace.with_name("run.png").symlink_to(trace)
        assert "replace the trace" in complaint("plot", trace)
        assert "replace the trace" in complaint("plot", trace.rename(trace.with_name("odd.png")))
        assert trace.with_name("odd.png").read_bytes() == content

    def test_a_device_keeps_its_name(self, call, trace, tmp_path):
        (tmp_path / "null").symlink_to("/dev/null")
        assert call("plot", trace, "-o", tmp_path / "null") == f"Wrote {tmp_path / 'null'}\n"

    def test_without_matplotlib_names_the_extra(self, complaint, trace, monkeypatch):
        monkeypatch.setitem(sys.modules, "matplotlib", None)
        assert "'plot' extra" in complaint("plot", trace)
