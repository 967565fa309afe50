"""Reads damaged files in a process of its own, and prints what is wrong with the outcomes.

Its arguments are the first seed, the number of seeds, a folder, and the names of formats. The file
that it dies on stays in that folder.
"""

import faulthandler
import os
import re
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import cudamem as cm
from support import GIB
from support.files import open_descriptors
from support.fuzzing.formats import FORMATS, Sample

CPU_SECONDS = 20  # for a read that takes a millisecond, so that only a runaway reaches it
MEMORY = GIB


@contextmanager
def capped_memory() -> Iterator[None]:
    """Only writable private pages count, so the ranges that a driver reserves do not."""
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def damaged(sample: Sample, good: bytes, chance: Random) -> bytes:
    data = sample.mutation(chance, good)
    while chance.random() < 0.3:
        with suppress(Exception):  # its layers may no longer parse
            data = sample.mutation(chance, data)
    return data


def outcome(sample: Sample, reader: Callable[[str], object], path: str) -> str:
    """Return "read", "refused", or what is wrong."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        with capped_memory():
            reader(path)
    except Exception as error:
        text = str(error)
        clear = isinstance(error, sample.errors) and not isinstance(error, UnicodeError)
        if clear and (sample.named or os.getcwd()) in text:
            return "refused"
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {frame.filename}:{frame.lineno}\t{text[:300]!a}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "read"


def fuzz(name: str, seeds: range, doing: int) -> None:
    samples = [(each, Path(each.path).read_bytes()) for each in FORMATS[name][0]()]
    for sample, _ in samples:
        for reader in sample.readers:
            reader(os.path.abspath(sample.path))
    descriptors, outcomes = open_descriptors(), Counter[str]()
    for seed in seeds:
        sample, good = samples[seed % len(samples)]
        path, case = Path(sample.path).absolute(), f"{name}: seed {seed}, {sample.path}"
        os.pwrite(doing, case.encode().ljust(200), 0)
        faulthandler.dump_traceback_later(120, exit=True)
        path.write_bytes(damaged(sample, good, Random(seed)))
        for reader in sample.readers:
            found = outcome(sample, reader, str(path))
            kind = found.partition("\t")[0]
            if kind not in ("read", "refused", *outcomes):
                print(f"{case}: {found}", flush=True)
            outcomes[kind] += 1
        path.write_bytes(good)
    faulthandler.cancel_dump_traceback_later()
    if not (outcomes["read"] and outcomes["refused"]):
        print(f"{name}: the damage is all of one kind: {outcomes}")
    if (left := open_descriptors() - descriptors) > 0:
        print(f"{name}: {left} descriptors were left open")


def main(first: str, count: str, folder: str, *names: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    warnings.simplefilter("ignore")  # NumPy's and PyTorch's, about odd values
    cm.Device(0).make_current()
    doing = os.open(Path(folder, "doing"), os.O_WRONLY | os.O_CREAT)
    for name in names:
        Path(folder, name).mkdir()
        os.chdir(Path(folder, name))
        fuzz(name, range(int(first), int(first) + int(count)), doing)


if __name__ == "__main__":
    main(*sys.argv[1:])
