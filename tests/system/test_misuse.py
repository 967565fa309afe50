"""No public call crashes, hangs, leaks or fails obscurely, whatever it is given."""

import pytest
from support import misuse

pytestmark = pytest.mark.sim


def test_bad_arguments(tmp_path):
    assert misuse.findings(misuse.__name__, "arguments", 0.05, tmp_path) == ""


def test_closed_blank_and_subclassed_receivers(tmp_path):
    assert misuse.findings(misuse.__name__, "receivers", 1, tmp_path) == ""


def test_calls_in_captures_host_functions_and_forks_and_on_a_sleeping_pool(tmp_path):
    assert misuse.findings(misuse.__name__, "settings", 0.25, tmp_path) == ""


def test_objects_from_before_a_reset(tmp_path):
    assert misuse.findings(misuse.__name__, "resets", 0.25, tmp_path) == ""
