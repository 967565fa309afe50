"""The installed stubs, as a user's type checker sees them."""

import os
from pathlib import Path

import pytest
from support import run_python, run_script


def test_right_uses_pass_and_wrong_ones_are_caught():
    pytest.importorskip("mypy")
    scripts = Path(__file__).parent / "typed"
    options = ["--strict", "--config-file=", "--cache-dir", os.devnull]
    done = run_python(
        "-m", "mypy", *options, scripts / "right.py", scripts / "wrong.py", timeout=280
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_module_needs_typing_extensions_to_run():
    output = run_script("""
        import importlib, pkgutil, sys
        sys.modules["typing_extensions"] = None
        for module in pkgutil.walk_packages(cm.__path__, "cudamem."):
            # These run the command line, or import a library that may be absent.
            apart = ("__main__", "cuda_core", "cupy", "rmm")
            apart += ("dcp", "dcp_reader", "dcp_staging", "dcp_writer")
            if module.name.rpartition(".")[2] not in apart:
                importlib.import_module(module.name)
                print(module.name)
    """)
    assert {"cudamem.data.loader", "cudamem.kernels.graph"} <= set(output.split())
