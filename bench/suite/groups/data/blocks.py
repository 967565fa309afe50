"""shuffle="blocks" on a file that is not in the page cache, against reading it in sequence."""

import math
import os
import time
from collections.abc import Iterator

import numpy as np

from suite import driver, files
from suite.groups.data import epochs
from suite.groups.data.batches import RECORDS
from suite.libraries.base import Library
from suite.model import GIB, Cell, Row, Settings, Target
from suite.timing import rates

_LONGEST_READ = 2  # seconds

ROW = Row(
    "blocks_cold",
    'shuffle="blocks", 4 GiB of 4 KiB rows, cold',
    "GB/s",
    (Target("speedup", 0.75, "baseline"),),
)


def measure(library: Library, settings: Settings) -> Iterator[Cell]:
    """Yield the rate of a new loader's first epoch, and that of a plain read."""
    data, batch = library.api.data, RECORDS.batch(settings)
    shape = RECORDS.source(settings.size(4 * GIB), settings)
    with (
        files.short_lived(files.npy(settings.scratch / "cold.npy", shape)) as path,
        files.short_lived(settings.scratch / "sparse") as sparse,
    ):
        # Beside a file as large as the RAM, the rows are read as they would be from such a file.
        with sparse.open("wb") as file:
            file.truncate(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        vast = data.Rows([path, sparse], dtype="uint8", shape=RECORDS.row)[: shape[0]]
        if not files.evict(path):
            yield Cell(ROW.name, library.name, "", "subject", note="could not be made cold")
            return
        plain = files.read_through(path, _LONGEST_READ)
        for source, variant, role in ((vast, "", "subject"), (path, "if it fits in RAM", "shown")):
            if not files.evict(path):
                raise RuntimeError("the file has stayed in the page cache")
            start = time.perf_counter()
            with data.Loader(source, batch[0], shuffle="blocks") as loader:
                for _ in loader:
                    pass
                driver.drain()
                seconds = time.perf_counter() - start
                on_host = epochs.downloaded(iter(loader), library.address, batch)
                epochs.check_rows(on_host, np.load(path, mmap_mode="r"), len(loader) // 8)
                on_host.close()
            yield Cell(ROW.name, library.name, variant, role, rates(math.prod(shape), [seconds]))
        yield Cell(ROW.name, "read", "in sequence", "baseline", [plain])
