"""The examples in the manual of release 0.1.0 still run. Never edit released/manual.md."""

import re

from support import TESTS, manual

_, *PARTS = re.split(r"^## (\w+)$", (TESTS / "released" / "manual.md").read_text(), flags=re.M)
TEXTS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


@manual.examples("python", TEXTS)
def test_a_released_example_runs(source, tmp_path, monkeypatch):
    manual.run_python_example(source, tmp_path, monkeypatch)


@manual.examples("c", TEXTS)
def test_a_released_c_example_runs(source, tmp_path):
    manual.run_c_example(source, tmp_path)


@manual.examples("cython", TEXTS)
def test_a_released_cython_example_runs(source, tmp_path):
    manual.run_cython_example(source, tmp_path)


@manual.examples("sh", TEXTS)
def test_a_released_shell_example_runs(source, tmp_path):
    manual.run_shell_example(source, tmp_path)
