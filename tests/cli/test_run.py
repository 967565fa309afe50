"""`cudamem run`: a program behaves as under `python`, and its libraries are installed in time."""

import os
import signal
import sys
import zipapp
from functools import partial

import pytest
from support import MIB, run_python
from support.launching import cudamem_run, outcome, path_with, write_script
from support.standins import write_files

from cudamem.cli.trace_reader import read_trace

WHO_AM_I = """
    import sys
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
    print(sys.argv, sys.path[0], sys.path[2:], vars(sys.modules["__main__"]) is globals())
    print(sorted(globals()), type(__builtins__))
"""


@pytest.fixture
def script(tmp_path):
    return partial(write_script, tmp_path)


@pytest.mark.parametrize(
    ("source", "status"),
    [
        pytest.param(WHO_AM_I, 0, id="identity"),
        pytest.param("raise SystemExit(7)", 7, id="status"),
        pytest.param("raise SystemExit('enough')", 1, id="message"),
        pytest.param("def f():\n    raise ValueError('mine')\nf()", 1, id="ValueError"),
        pytest.param("try:\n    1 / 0\nfinally:\n    open('/no/such')", 1, id="chained"),
        pytest.param("import no_such_module", 1, id="missing-module"),
        pytest.param("def f(:", 1, id="syntax"),
        pytest.param(
            "import atexit, signal\natexit.register(print, 'bye')\nsignal.raise_signal(2)",
            -signal.SIGINT,
            id="ctrl-c",
        ),
        pytest.param(
            """
            import sys, traceback
            sys.excepthook = lambda kind, value, frames: print(traceback.format_tb(frames))
            raise MemoryError
            """,
            1,
            id="excepthook",
        ),
        pytest.param(
            """
            import atexit, pickle, sys
            def f(): pass
            atexit.register(lambda: print(pickle.loads(pickle.dumps(f)) is f, sys.argv))
            """,
            0,
            id="at-exit",
        ),
    ],
)
def test_a_script_behaves_as_under_python(script, source, status):
    command = (script(source), "--report", "--re", "-m", "-h", "--", "--version", "a b")
    expected = run_python(*command)
    assert expected.returncode == status
    assert outcome(cudamem_run(*command)) == outcome(expected)


def test_a_linked_script_imports_from_beside_its_target(script, tmp_path):
    link = tmp_path / "links" / "link.py"
    link.parent.mkdir()
    link.symlink_to(script(WHO_AM_I))
    assert outcome(cudamem_run("--", link)) == (0, run_python(link).stdout, "")


@pytest.mark.parametrize("kind", ["folder", "zip"])
def test_an_application_runs(tmp_path, kind):
    target = tmp_path / "app"
    write_files(target, {"__main__.py": WHO_AM_I})
    if kind == "zip":
        zipapp.create_archive(target, target := tmp_path / "app.pyz")
    assert outcome(cudamem_run(target, "x")) == (0, run_python(target, "x").stdout, "")


@pytest.mark.parametrize(("module", "status"), [("app", 0), ("app.bad", 1), ("absent", 1)])
def test_a_module_behaves_as_under_python(tmp_path, module, status):
    source = WHO_AM_I.replace("sys.path[0]", "sys.path[0] == __import__('os').getcwd()")
    files = {"__init__.py": "", "__main__.py": source, "bad.py": "raise OSError('mine')"}
    write_files(tmp_path / "app", files)
    command = ("-m", module, "--with", "x")
    expected = run_python(*command, PYTHONPATH=tmp_path)
    assert expected.returncode == status
    assert outcome(cudamem_run(*command, PYTHONPATH=tmp_path)) == outcome(expected)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_finds_the_scripts_functions_and_classes(script, method):
    source = """
        import multiprocessing, sys
        class Box(int): pass
        def square(x): return Box(x * x)
        if __name__ == "__main__":
            with multiprocessing.get_context(sys.argv[1]).Pool(1) as workers:
                print(workers.map(square, [2, 3]))
    """
    assert outcome(cudamem_run(script(source), method)) == (0, "[4, 9]\n", "")


def test_libraries_are_installed_once_as_they_are_imported(script):
    source = """
        import importlib, importlib.util, sys, spy
        importlib.util.find_spec("torch")
        import numba, rmm
        print({"cupy", "torch", "numba.cuda"} & set(sys.modules))
        import torch.version
        print("between")
        from numba import cuda
        importlib.reload(torch)
        import cupy.cuda
        print(cupy.cuda.get_allocator().__module__)
        print(type(torch.__loader__).__name__, torch.__spec__.loader is torch.__loader__)
    """
    done = cudamem_run(script(source))
    assert done.stdout.splitlines() == [
        "set()",
        "installed torch True",
        "between",
        "installed numba True",
        "cudamem.adapters.cupy_memory",
        "SourceFileLoader True",
    ], done.stderr


def test_with_chooses_the_libraries(script):
    done = cudamem_run("--with", "rmm, numba", script("import spy, torch, rmm, numba.cuda"))
    assert outcome(done) == (0, "installed rmm True\ninstalled numba True\n", "")


def test_a_script_may_import_the_adapter_first(script):
    done = cudamem_run(script("import spy, cudamem.adapters.numba"))
    assert outcome(done) == (0, "installed numba True\n", "")


def test_another_finder_may_redirect_a_library(script):
    source = """
        import os, sys, spy
        class Redirect:
            def find_spec(self, name, path, target=None):
                there = [os.path.join(sys.path[0], "elsewhere")]
                if name == "numba.cuda" and path != there:
                    specs = (finder.find_spec(name, there) for finder in sys.meta_path)
                    return next(filter(None, specs))
        sys.meta_path.insert(int(sys.argv[1]), Redirect())
        import numba.cuda
    """
    path = script(source, {"elsewhere/cuda/__init__.py": "finished = 'elsewhere'"})
    for place in (0, 1):
        assert outcome(cudamem_run(path, place)) == (0, "installed numba elsewhere\n", "")


def test_a_cpu_only_pytorch_is_left_alone(script):
    path = script("import spy, torch\nprint('ran')", {"torch/version.py": "cuda = None"})
    assert outcome(cudamem_run(path)) == (0, "ran\n", "")


def test_a_broken_library_fails_as_under_python(script):
    path = script("import torch", {"torch/version.py": "raise OSError('broken')"})
    done, expected = cudamem_run(path), run_python(path)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "OSError: broken")
    assert done.stderr == expected.stderr or sys.version_info < (3, 11)  # which shows the hook


def test_a_failed_install_stops_the_script_only_if_the_library_was_named(script):
    adapter = "def install(pool):\n    raise RuntimeError('no compiler')"
    path = script("import spy, torch\nprint('ran')", {"adapters/torch.py": adapter})
    warning = "cudamem: torch keeps its own allocator: no compiler\n"
    assert outcome(cudamem_run(path)) == (0, "ran\n", warning)
    error = "cudamem: cannot install into torch: no compiler\n"
    assert outcome(cudamem_run("--with", "torch", path)) == (1, "", error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--with", "cupy,jax"], "unknown library 'jax'; choose from cupy"),
        (["--with", ""], "unknown library ''"),
        (["--max-size", "lots"], "--max-size must be a size"),
        (["--record", "no/such/trace.csv"], "no/such/trace.csv"),
        (["--record", "."], "Is a directory"),
        (["--record", "trace.npy"], "a trace is CSV"),
        (["no-such-command"], "No such file or command: 'no-such-command'"),
        (["absent.py"], "absent.py"),
    ],
)
def test_bad_options_fail_before_the_script_starts(script, options, message):
    done = cudamem_run(*options, script("print('ran')"))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_a_named_library_must_be_installed(script, tmp_path):
    write_files(tmp_path / "site", {"sitecustomize.py": "import sys\nsys.modules['rmm'] = None"})
    done = cudamem_run("--with", "rmm", script("print('ran')"), PYTHONPATH=tmp_path / "site")
    assert outcome(done) == (1, "", "cudamem: rmm is not installed\n")


def test_a_script_is_required():
    done = cudamem_run("--report")
    assert done.returncode == 2
    assert "a script or a module is required" in done.stderr


@pytest.mark.sim
def test_the_driver_is_not_loaded_before_the_script_needs_it(script, tmp_path):
    source = """
        import os, cupy, cudamem as cm
        print("libcuda" in open("/proc/self/maps").read())
        os.environ["CUDAMEM_SIM_DEVICES"] = "3"
        print(cm.device_count(), cm.get_pool(2).max_size)
    """
    options = "--max-size", "64MiB", "--report", "--record", tmp_path / "trace.csv"
    done = cudamem_run(*options, script(source))
    assert outcome(done) == (0, f"False\n3 {64 * MIB}\n", "cudamem: no pool was used\n")


def test_max_size_limits_the_libraries(script):
    source = """
        import cupy
        kept = cupy.cuda.alloc(48 << 20)
        print("fits")
        cupy.cuda.alloc(48 << 20)
    """
    done = cudamem_run("--max-size", "64MiB", script(source))
    assert (done.returncode, done.stdout) == (1, "fits\n")
    assert done.stderr.splitlines()[-1].startswith("cupy.cuda.memory.OutOfMemoryError")


@pytest.mark.parametrize("name", ["trace.csv", "trace.csv.gz"])
def test_record_covers_exit_handlers_and_survives_a_failure(script, tmp_path, name):
    source = """
        import atexit, cupy
        atexit.register(lambda: cupy.cuda.alloc(2000) and None)
        cupy.cuda.alloc(1000)
        raise SystemExit(3)
    """
    assert outcome(cudamem_run("--record", tmp_path / name, script(source))) == (3, "", "")
    rows = [(row.op, row.nbytes, row.owner) for row in read_trace(tmp_path / name)]
    assert rows == [(op, size, "cupy") for size in (1000, 2000) for op in ("alloc", "free")]


def test_record_without_its_file_does_not_replace_the_script(script, tmp_path):
    path = script("print('ran')", {"config.yaml": "epochs: 3"})
    source = path.read_text()
    done = cudamem_run("--record", path, tmp_path / "config.yaml")
    assert (done.returncode, done.stdout, path.read_text()) == (1, "", source)
    assert "only another trace" in done.stderr and "script.py" in done.stderr


@pytest.mark.parametrize("program", ["script.py", "folder", "-m absent", "-m torch.absent"])
def test_a_program_that_cannot_start_leaves_an_earlier_trace(script, tmp_path, program):
    earlier = "op,id,nbytes\nalloc,0,8\n"
    script("def f(:", {"trace.csv": earlier, "folder/notes.txt": ""})
    command = program.split() if " " in program else [tmp_path / program]
    done = cudamem_run("--record", tmp_path / "trace.csv", *command, PYTHONPATH=tmp_path)
    assert (done.returncode, (tmp_path / "trace.csv").read_text()) == (1, earlier)


@pytest.mark.parametrize("source", ["raise SystemExit(2)", "import cudamem\ncudamem.get_pool()"])
def test_a_run_that_allocates_nothing_keeps_an_earlier_trace_and_says_so(script, tmp_path, source):
    earlier = "op,id,nbytes\nalloc,0,8\n"
    done = cudamem_run("--record", tmp_path / "trace.csv", script(source, {"trace.csv": earlier}))
    assert (tmp_path / "trace.csv").read_text() == earlier
    assert done.stderr.count("\n") == 1 and "trace.csv, which holds another run" in done.stderr


@pytest.mark.parametrize("name", ["trace.csv", "trace.csv.gz"])
@pytest.mark.parametrize("source", ["pass", "import cudamem\ncudamem.get_pool()"])
def test_a_run_that_allocates_nothing_leaves_an_empty_trace(script, tmp_path, name, source):
    assert outcome(cudamem_run("--record", tmp_path / name, script(source))) == (0, "", "")
    assert list(read_trace(tmp_path / name)) == []


def test_report_shows_each_pool_that_was_used(script):
    source = """
        import cupy, cudamem as cm
        kept = cupy.cuda.alloc(3 << 20)
        idle, closed, own = cm.MemPool(), cm.MemPool(), cm.MemPool(backing="slabs")
        closed.allocate(1), own.allocate(1), cupy.cuda.alloc_pinned_memory(1)
        closed.close()
    """
    done = cudamem_run("--report", script(source))
    assert (done.returncode, done.stdout) == (0, "")
    lines = done.stderr.splitlines()
    titles = [line for line in lines if not line.startswith(" ")]
    assert titles[:2] == ["MemPool on device 0 (pages)", "MemPool on device 0 (slabs)"]
    assert len(titles) == 3
    assert "pinned" in titles[2].lower()
    assert ["cupy", "3.00", "MiB"] in map(str.split, lines)


def test_a_fork_does_not_report(script):
    done = cudamem_run("--report", script("import os\nif os.fork():\n    os.wait()"))
    assert done.stderr.count("no pool was used") == 1


def test_nothing_is_imported_before_the_script_needs_it(script, tmp_path):
    path = script("import sys\nprint({'numpy', 'cudamem'} & set(sys.modules))")
    done = cudamem_run("--record", tmp_path / "trace.csv", path)
    assert outcome(done) == (0, "set()\n", "")


def test_the_interpreters_options_are_kept(script):
    path = script("import sys\nprint(sys.flags, sys.warnoptions, sys.stdout.write_through)")
    options = "-O", "-u", "-Wignore"
    expected = run_python(*options, path).stdout
    assert outcome(run_python(*options, "-m", "cudamem", "run", path)) == (0, expected, "")


def test_numba_is_installed_into_each_of_its_packages(script):
    path = script("import spy, numba_cuda_mlir\nprint('between')\nimport numba.cuda")
    expected = "installed mlir True\nbetween\ninstalled numba True\n"
    assert outcome(cudamem_run("--with", "numba", path)) == (0, expected, "")


def test_all_can_be_joined_by_other_libraries(script):
    done = cudamem_run("--with", "all,rmm", script("import spy, torch, rmm"))
    assert outcome(done) == (0, "installed torch True\ninstalled rmm True\n", "")


class TestCommands:
    SOURCE = "import sys, cupy\nprint(cupy.cuda.alloc(1024).mem.size, sys.argv[1:])"

    @pytest.mark.parametrize("python", [os.path.basename(sys.executable), sys.executable])
    def test_python_itself_is_the_main_process(self, script, tmp_path, python):
        command = "--record", tmp_path / "trace.csv", python, script(self.SOURCE), "-m"
        done = cudamem_run(*command, PATH=path_with(os.path.dirname(sys.executable)))
        assert outcome(done) == (0, "1024 ['-m']\n", "")
        assert [row.nbytes for row in read_trace(tmp_path / "trace.csv")] == [1024, 1024]

    @pytest.mark.parametrize("by_path", [False, True])
    def test_a_shell_script_passes_it_on(self, script, tmp_path, by_path):
        job = f'#!/bin/sh\nyes | head -n 1\n"{sys.executable}" "{tmp_path}/script.py" "$@"\nexit 5'
        script(self.SOURCE, {"bin/job": job})
        (tmp_path / "bin/job").chmod(0o755)
        command = tmp_path / "bin/job" if by_path else "job"
        done = cudamem_run(command, "a b", PATH=path_with(tmp_path / "bin"))
        assert outcome(done) == (5, "y\n1024 ['a b']\n", "")  # `yes` would complain of SIGPIPE

    @pytest.mark.parametrize(
        ("file", "ran"), [("job", "file"), ("job/__main__.py", "file"), ("job/x.py", "command")]
    )
    def test_only_a_program_here_hides_a_command(self, tmp_path, file, ran):
        write_files(tmp_path, {file: "print('file')", "bin/job": "#!/bin/sh\necho command"})
        (tmp_path / "bin/job").chmod(0o755)
        start = f"import os, cudamem.cli.main as m; os.chdir({str(tmp_path)!r}); m.main()"
        done = run_python("-c", start, "run", "job", PATH=path_with(tmp_path / "bin"))
        assert outcome(done) == (0, f"{ran}\n", "")
