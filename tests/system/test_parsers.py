"""A damaged file is read, or refused with an error that names it, in bounded memory and time.

For a longer search, set CUDAMEM_TEST_SEEDS. CUDAMEM_TEST_SEED is the first seed.
"""

import os
from importlib.util import find_spec

import pytest
from support import run_python
from support.fuzzing.formats import FORMATS

pytestmark = pytest.mark.sim

SEEDS = os.environ.get("CUDAMEM_TEST_SEED", 0), os.environ.get("CUDAMEM_TEST_SEEDS", 60)
POSSIBLE = [name for name, (_, needs) in FORMATS.items() if find_spec(needs)]


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    """One process reads every format, since starting it takes longer than a format's cases."""
    folder = tmp_path_factory.mktemp("damaged")
    simulator = {"CUDAMEM_DRIVER": "sim", "CUDAMEM_SIM_MEMORY": "256MiB"}
    done = run_python(
        "-m", "support.fuzzing.run", *SEEDS, folder, *POSSIBLE, timeout=None, **simulator
    )
    last = "".join(path.read_text().strip() for path in folder.glob("doing"))
    assert (done.returncode, done.stderr) == (0, ""), f"{last}, in {folder}\n{done.stderr}"
    return done.stdout.splitlines()


@pytest.mark.parametrize("name", FORMATS)
def test_damage_is_read_or_named(findings, name):
    if name not in POSSIBLE:
        pytest.skip(f"needs {FORMATS[name][1]}")
    assert [line for line in findings if line.startswith(f"{name}: ")] == []
