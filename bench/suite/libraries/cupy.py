"""CuPy."""

from typing import Any

import numpy as np

from suite.libraries.base import Library, Pool, Way

_KERNEL = "kernel = cupy.RawKernel(code.SOURCE, code.NAME)"
_FILL_CACHE = "alloc_pinned_memory(n)"
_EMPTY_CACHE = "cupy.get_default_pinned_memory_pool().free_all_blocks()"


class Cupy(Library):
    """CuPy with its own device and pinned pools."""

    name = module = "cupy"
    pools = ("",)
    ways = (
        Way("allocate", "alloc(n)"),
        Way("allocate_pinned", "alloc_pinned_memory(n)"),
        Way("from_host", "asarray(a)"),
        Way("launch", "kernel((1,), (1,), (buf, other, count))", setup=_KERNEL),
        Way("array_interface", "buf.__cuda_array_interface__"),
        Way("dlpack", "buf.__dlpack__()"),
        Way("upload", "buf.set(a); wait()", "set"),
        # asarray stages through pinned memory. Dropping buf first gives it the poisoned block.
        Way("upload", "buf = None; buf = asarray(a); wait()", "asarray", setup=_FILL_CACHE),
        Way("download", "buf.get(out=a)"),
        Way("download_new", "buf.get()"),
        Way("own_upload", "asarray(a)", "asarray"),
        Way("own_download", "cupy.asnumpy(buf)", "asnumpy"),
        Way("pin", "alloc_pinned_memory(n)", reset=_EMPTY_CACHE),
        Way("pin", "cupy.cuda.PinnedMemory(n)", "no pool", "extra"),
        Way("load_npy", "cupy.load(path)"),
    )

    def names(self) -> dict[str, Any]:
        cupy = self.api
        return {
            "cupy": cupy,
            "alloc": cupy.cuda.alloc,
            "alloc_pinned_memory": cupy.cuda.alloc_pinned_memory,
            "asarray": cupy.asarray,
            "wait": cupy.cuda.get_current_stream().synchronize,
        }

    def device(self, nbytes: int) -> Any:
        return self.api.empty(nbytes, np.uint8)

    def address(self, memory: Any) -> int:
        return memory.data.ptr if isinstance(memory, self.api.ndarray) else memory.ptr

    def pool(self, variant: str, cap: int | None) -> Pool:
        pool = self.api.cuda.MemoryPool()
        if cap is not None:
            pool.set_limit(size=cap)
        # The pool shrinks only when memory runs out, so with no cap its size is its peak.
        return Pool(pool.malloc, pool.total_bytes, pool.free_all_blocks)
