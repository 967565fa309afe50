"""Both kinds of batch source, and a check of `record_stream` that needs a fresh process."""

import numpy as np

import cudamem as cm
from cudamem.data import Loader, prefetch
from support import MIB
from support.loaders import numbered

SOURCES = {
    "Loader": lambda rows, output: Loader(rows, 1, output=output),
    "prefetch": lambda rows, output: prefetch(np.split(rows, len(rows)), output=output),
}


def wrong_means(torch, batches):
    side, means = torch.cuda.Stream(), []
    for batch in batches:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            means.append(batch.mean())
        batch.record_stream(side)
    torch.cuda.synchronize()
    return sum(mean.item() != number for number, mean in enumerate(means))


def check_record_stream():
    import torch

    rows = numbered(60, MIB // 4, "float32")
    for source in SOURCES.values():
        assert wrong_means(torch, source(rows, "torch")) == 0
    assert wrong_means(torch, Loader(rows, 1, output="torch", pool=cm.MemPool())) == 0
    assert wrong_means(torch, map(torch.from_dlpack, Loader(rows, 1))) == 0
