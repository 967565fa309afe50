"""The manual's examples run, and what it links to and names exists."""

import re

import pytest
from support import ROOT, TESTS, manual

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page.stem: page.read_text() for page in PAGES}
MANUAL = [page for page in PAGES if page.stem not in manual.PROJECT_PAGES]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@manual.examples("python", TEXTS)
def test_an_example_runs(source, tmp_path, monkeypatch):
    manual.run_python_example(source, tmp_path, monkeypatch)


@manual.examples("c", TEXTS)
def test_a_c_example_runs(source, tmp_path):
    manual.run_c_example(source, tmp_path)


@manual.examples("cython", TEXTS)
def test_a_cython_example_runs(source, tmp_path):
    manual.run_cython_example(source, tmp_path)


@manual.examples("sh", TEXTS)
def test_a_shell_example_runs(source, tmp_path):
    manual.run_shell_example(source, tmp_path)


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
