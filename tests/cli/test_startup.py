"""`CUDAMEM_INSTALL`, installs whose `cudamem.pth` Python does not read, and `%load_ext cudamem`."""

import os
import subprocess
import sys
import venv
from functools import partial
from pathlib import Path

import pytest
from support import run_python
from support.launching import cudamem_run, outcome, write_script
from support.standins import write_files

import _cudamem_startup
import cudamem as cm

HOME = Path(cm.__file__).parents[1]
installed = pytest.mark.skipif(
    not (HOME / "cudamem.pth").exists(), reason="an editable install has no cudamem.pth"
)
ALLOCATOR = "import cupy\nprint(cupy.cuda.get_allocator().__module__)"


@pytest.fixture
def script(tmp_path):
    return partial(write_script, tmp_path)


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """The interpreter of an environment with nothing in it."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def run_other(python, *arguments, path, cwd):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [python, *arguments]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, check=False)


@installed
class TestTheVariable:
    @pytest.mark.parametrize(
        ("value", "names"),
        [("all", ["torch", "numba"]), (" rmm, torch ", ["torch", "rmm"]), ("", []), (None, [])],
    )
    def test_it_chooses_the_libraries(self, script, value, names):
        done = run_python(script("import spy, torch, numba.cuda, rmm"), CUDAMEM_INSTALL=value)
        assert outcome(done) == (0, "".join(f"installed {name} True\n" for name in names), "")

    def test_it_imports_next_to_nothing(self):
        def modules(value):
            done = run_python("-c", "import sys; print(*sys.modules)", CUDAMEM_INSTALL=value)
            return {name.partition(".")[0] for name in done.stdout.split()}

        unset = modules(None)
        assert "site" in unset and not any(name.endswith("cudamem_startup") for name in unset)
        assert modules("all") - unset - sys.stdlib_module_names == {"_cudamem_startup"}

    def test_a_cpu_only_pytorch_does_not_import_cudamem(self, script):
        source = "import sys, torch\nprint('cudamem' in sys.modules)"
        done = run_python(
            script(source, {"torch/version.py": "cuda = None"}), CUDAMEM_INSTALL="all"
        )
        assert outcome(done) == (0, "False\n", "")

    @pytest.mark.parametrize("value", ["1", "cupy,jax", "cupy\ntorch", "cupy,"])
    def test_a_bad_value_is_one_line(self, script, value):
        done = run_python(script(ALLOCATOR), CUDAMEM_INSTALL=value)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "cupy.cuda\n", 1)
        assert done.stderr.startswith("cudamem: CUDAMEM_INSTALL is ignored: unknown library")

    def test_uninstall_overrules_it(self, script):
        path = script("import cudamem\ncudamem.uninstall()\n" + ALLOCATOR)
        assert outcome(run_python(path, CUDAMEM_INSTALL="all")) == (0, "cupy.cuda\n", "")

    def test_run_leaves_pythonpath_alone(self):
        command = "-c", "import os; print(os.environ['PYTHONPATH'])"
        assert cudamem_run(sys.executable, *command).stdout == run_python(*command).stdout


@installed
class TestThroughPythonpath:
    SOURCE = """
        import subprocess, sys, cupy, sitecustomize
        print(cupy.cuda.get_allocator().__module__, sitecustomize.mine, flush=True)
        assert not any("_cudamem_startup" in entry for entry in sys.path)
        if sys.argv[1:]:
            subprocess.run([sys.executable, __file__], check=True)
    """

    def test_children_inherit_and_another_sitecustomize_runs(self, script, tmp_path, other_python):
        path = script(self.SOURCE, {"site/sitecustomize.py": "mine = True"})
        packages = [entry for entry in sys.path if entry.endswith("-packages")]
        command = "-m", "cudamem", "run", path, "again"
        done = run_other(other_python, *command, path=[tmp_path / "site", *packages], cwd=tmp_path)
        assert outcome(done) == (0, "cudamem.adapters.cupy_memory True\n" * 2, "")

    def test_an_interpreter_that_would_not_load_it_is_refused(self, script, tmp_path):
        packages = [entry for entry in sys.path if entry.endswith("-packages")]
        command = "-S", "-m", "cudamem", "run", script("print('ran')")
        done = run_other(sys.executable, *command, path=packages, cwd=tmp_path)
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.startswith("cudamem: under -S")


def test_a_child_in_an_environment_without_cudamem_just_runs(script, other_python):
    folder = Path(_cudamem_startup.__file__).with_name("site")
    source = f"""
        import os, subprocess, sys
        env = dict(os.environ, PYTHONPATH={str(folder)!r})
        subprocess.run([sys.argv[1], os.path.join(sys.path[0], "child.py")], env=env, check=True)
    """
    done = cudamem_run(script(source, {"child.py": ALLOCATOR}), other_python)
    assert outcome(done) == (0, "cupy.cuda\n", "")


def test_ipython_loads_and_unloads_it(script, tmp_path):
    pytest.importorskip("IPython")
    cells = f"""
        import os, subprocess, sys
        sys.path.insert(0, {str(tmp_path)!r})
        import spy, cupy
        before = dict(os.environ)
        def show():
            print(cupy.cuda.get_allocator().__module__, flush=True)
            subprocess.run([sys.executable, {str(script(ALLOCATOR))!r}], check=True)
        %load_ext cudamem
        show()
        import torch
        %unload_ext cudamem
        show()
        import numba.cuda
        print(dict(os.environ) == before)
    """
    write_files(tmp_path, {"cells.ipy": cells})
    command = "-m", "IPython", "--colors=nocolor", tmp_path / "cells.ipy"
    done = run_python(*command, IPYTHONDIR=tmp_path)
    assert done.stdout.splitlines() == [
        *["cudamem.adapters.cupy_memory"] * 2,
        *["installed torch True", "uninstalled torch"],
        *["cupy.cuda"] * 2,
        "True",
    ], done.stderr
