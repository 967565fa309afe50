"""The manual's examples run, and what it links to and names exists."""

import ctypes
import re
import shlex
import sysconfig
from pathlib import Path

import pytest
from support import MIB, ROOT, TESTS, run_python, run_script
from support.native import build, compile_c

import cudamem as cm

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The other pages' commands build, test and benchmark the project.
MANUAL = [page for page in PAGES if page.stem not in ("README", "contributing", "performance")]


def examples(language, pages=PAGES):
    found = [
        pytest.param(source, id=f"{page.stem}-{number}")
        for page in pages
        for number, source in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]
    assert found
    return pytest.mark.parametrize("source", found)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@examples("python")
def test_an_example_runs(source, tmp_path, monkeypatch):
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


def check_use_of_scratch(use_scratch):
    pool, stream = cm.get_pool(), cm.Stream()
    before = pool.stats()
    assert use_scratch(MIB, stream.handle) == 0
    after = pool.stats()
    assert after.total_allocations == before.total_allocations + 1
    assert after.used_current == before.used_current


@examples("c")
def test_a_c_example_runs(source, tmp_path):
    (tmp_path / "example.c").write_text(source)
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        pytest.skip("needs Python's headers")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-I", headers]
    compile_c(*flags, tmp_path / "example.c", "-o", tmp_path / "example.so")
    library = ctypes.PyDLL(str(tmp_path / "example.so"))
    library.use_scratch.argtypes = ctypes.c_size_t, ctypes.c_void_p
    assert library.set_up() == 0
    check_use_of_scratch(library.use_scratch)


@examples("cython")
def test_a_cython_example_runs(source, tmp_path):
    pytest.importorskip("Cython")
    (tmp_path / "example.pyx").write_text(source)
    done = run_python("-m", "cython", "-3", tmp_path / "example.pyx")
    assert done.returncode == 0, done.stderr
    check_use_of_scratch(build(tmp_path / "example.c", tmp_path).use_scratch)


@examples("sh", MANUAL)
def test_a_shell_example_runs(source, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import cudamem\nprint(cudamem.DeviceBuffer(8).nbytes)")
    command, *words = shlex.split(source)
    done = run_python("-m", command, *(script if word == script.name else word for word in words))
    assert (done.returncode, done.stdout) == (0, "8\n"), done.stderr


def test_no_example_is_of_a_kind_that_is_not_run():
    fences = [fence for page in MANUAL for fence in re.findall(r"^```(.*)", page.read_text(), re.M)]
    assert set(fences[::2]) <= {"python", "c", "cython", "sh"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_one_test_module_runs_each_program(path):
    modules = [test for test in TESTS.rglob("test_*.py") if f'"{path.name}"' in test.read_text()]
    assert len(modules) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    suite = "".join(path.read_text() for path in TESTS.rglob("*.py"))
    links = re.findall(r"\]\(([^)#:]+)[)#]", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for link, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", text):
        assert anchor in anchors(page.parent / (link or page.name)), link
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in suite] == []
