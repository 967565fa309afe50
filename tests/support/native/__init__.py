"""Building the C and Cython sources in this folder, and calling the C API through them."""

import importlib.util
import itertools
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import cudamem as cm

SOURCES = Path(__file__).parent
_numbers = itertools.count()


def compile_c(*arguments):
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(compiler[0]) is None:
        pytest.skip("needs a C compiler")
    command = [*compiler, "-I", cm.get_include(), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def build(source, folder, *flags):
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        pytest.skip("needs Python's headers")
    library = folder / f"{source.stem}.so"
    compile_c("-shared", "-fPIC", "-pthread", "-I", headers, *flags, source, "-o", library)
    spec = importlib.util.spec_from_file_location(source.stem, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Client:
    """A new client, whose calls must succeed."""

    def __init__(self, api, flags=0):
        self.api, self.name = api, f"native{next(_numbers)}"
        self.address = api.open_client(self.name, flags)

    def allocate(self, *arguments):
        status, ptr = self.api.allocate(self.address, *arguments)
        assert status == 0
        return ptr

    def free(self, *pointers):
        assert [self.api.free(self.address, ptr) for ptr in pointers] == [0] * len(pointers)

    def stats(self):
        status, stats = self.api.stats(self.address)
        assert status == 0
        return stats
