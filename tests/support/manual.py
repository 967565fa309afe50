"""Finding the examples in a manual's pages, and running them."""

import ctypes
import re
import shlex
import sysconfig
from pathlib import Path

import pytest

import cudamem as cm
from support import MIB, run_python, run_script
from support.native import build, compile_c

# Their commands build, test and benchmark the project.
PROJECT_PAGES = ("README", "contributing", "performance")


def examples(language, pages):
    """Parametrises `source` with the examples in `pages`, a dict from name to Markdown text."""
    found = [
        pytest.param(source, id=f"{name}-{number}")
        for name, text in pages.items()
        if language != "sh" or name not in PROJECT_PAGES
        for number, source in enumerate(re.findall(f"```{language}\n(.*?)```", text, re.S))
    ]
    assert found
    return pytest.mark.parametrize("source", found)


def _check_use_of_scratch(use_scratch):
    pool, stream = cm.get_pool(), cm.Stream()
    before = pool.stats()
    assert use_scratch(MIB, stream.handle) == 0
    after = pool.stats()
    assert after.total_allocations == before.total_allocations + 1
    assert after.used_current == before.used_current


def run_python_example(source, tmp_path, monkeypatch):
    libraries = re.findall(r"^import (cupy|torch)", source, re.M)
    if (libraries or source.startswith("# Needs a GPU.")) and cm.testing.is_simulated():
        pytest.skip("needs a GPU")
    for library in libraries:
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    if "install(" in source:  # it would change the allocators of later tests
        run_script(source)
    else:
        exec(source, {})


def run_c_example(source, tmp_path):
    (tmp_path / "example.c").write_text(source)
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        pytest.skip("needs Python's headers")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-I", headers]
    compile_c(*flags, tmp_path / "example.c", "-o", tmp_path / "example.so")
    library = ctypes.PyDLL(str(tmp_path / "example.so"))
    library.use_scratch.argtypes = ctypes.c_size_t, ctypes.c_void_p
    assert library.set_up() == 0
    _check_use_of_scratch(library.use_scratch)


def run_cython_example(source, tmp_path):
    pytest.importorskip("Cython")
    (tmp_path / "example.pyx").write_text(source)
    done = run_python("-m", "cython", "-3", tmp_path / "example.pyx")
    assert done.returncode == 0, done.stderr
    _check_use_of_scratch(build(tmp_path / "example.c", tmp_path).use_scratch)


def run_shell_example(source, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import cudamem\nprint(cudamem.DeviceBuffer(8).nbytes)")
    command, *words = shlex.split(source)
    done = run_python("-m", command, *(script if word == script.name else word for word in words))
    assert (done.returncode, done.stdout) == (0, "8\n"), done.stderr
