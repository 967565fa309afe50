"""Test modules share code only through `support`, and their folders hide no other module."""

import re

import pytest
from support import TESTS

# Applied to the text, so that it also finds imports in the scripts that tests run.
IMPORT_OF_A_TEST = re.compile(
    r"""(\bfrom +|\bimport +([\w.{}]+, *)*|(import_module|__import__)\(f?["'])[\w.]*\btest_\w+"""
)


@pytest.mark.parametrize(
    "template",
    [
        "import {}",
        "import os, {} as t",
        "import {{name}}, {}",
        "from {} import x",
        "from memory import {}",
        "from tests.memory.{} import x",
        "import_module('{}')",
    ],
)
def test_the_search_finds_each_form_of_import(template):
    assert IMPORT_OF_A_TEST.search(template.format("test_pool"))


def test_nothing_imports_a_test_module():
    found = [
        f"{path.relative_to(TESTS)}: {match[0]}"
        for path in TESTS.rglob("*.py")
        for match in IMPORT_OF_A_TEST.finditer(path.read_text().replace("\\n", "\n"))
    ]
    assert found == []


def test_support_is_the_only_package():
    """tests/ is on the path. Without an __init__.py, a folder yields to any module of its name."""
    assert [path.parent.name for path in TESTS.glob("*/__init__.py")] == ["support"]
