"""The driver's stream-ordered pool, through cuda-bindings."""

import importlib
from typing import Any

from suite.libraries.base import Library, Pool
from suite.model import MIB


def _checked(result: tuple[Any, ...]) -> Any:
    status = result[0]
    if status:
        raise (MemoryError if status.name.endswith("OUT_OF_MEMORY") else RuntimeError)(status.name)
    return result[-1]


class CudaBindings(Library):
    """NVIDIA's one-to-one bindings."""

    name = "cuda-bindings"
    module = "cuda.bindings"
    pools = ("driver pool",)

    def load(self) -> str:
        self._cu: Any = importlib.import_module("cuda.bindings.driver")
        return super().load()

    def pool(self, variant: str, cap: int | None) -> Pool:
        cu = self._cu
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = 0
        if cap is not None:
            properties.maxSize = max(cap - cap % (2 * MIB), 2 * MIB)  # zero would mean no cap
        pool, stream = _checked(cu.cuMemPoolCreate(properties)), cu.CUstream(0)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        high = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
        _checked(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(2**64 - 1)))
        allocate, free = cu.cuMemAllocFromPoolAsync, cu.cuMemFreeAsync

        def close() -> None:
            _checked(cu.cuStreamSynchronize(stream))
            _checked(cu.cuMemPoolDestroy(pool))

        return Pool(
            lambda nbytes: _checked(allocate(nbytes, pool, stream)),
            lambda: int(_checked(cu.cuMemPoolGetAttribute(pool, high))),
            close,
            lambda block: _checked(free(block, stream)),
        )
