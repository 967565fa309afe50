"""A damaged file is read, or refused with an error that names it, in bounded memory and time.

For a longer search, set CUDAMEM_TEST_SEEDS. CUDAMEM_TEST_SEED is the first seed.
"""

import os
from importlib.util import find_spec

import pytest
from support import run_python
from support.fuzzing.formats import FORMATS

SEEDS = os.environ.get("CUDAMEM_TEST_SEED", 0), os.environ.get("CUDAMEM_TEST_SEEDS", 100)


@pytest.mark.sim
@pytest.mark.parametrize("library", sorted({needs for _, needs in FORMATS.values()}))
def test_the_formats_that_need(library, tmp_path):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    names = [name for name, (_, needs) in FORMATS.items() if needs == library]
    simulator = {"CUDAMEM_DRIVER": "sim", "CUDAMEM_SIM_MEMORY": "256MiB"}
    done = run_python(
        "-m", "support.fuzzing.run", *SEEDS, tmp_path, *names, timeout=None, **simulator
    )
    last = "".join(path.read_text().strip() for path in tmp_path.glob("doing"))
    assert (done.returncode, done.stderr) == (0, ""), f"{last}, in {tmp_path}\n{done.stderr}"
    assert done.stdout == ""
