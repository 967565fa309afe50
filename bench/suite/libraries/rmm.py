"""RMM."""

from typing import Any

from suite.libraries.base import Library, Pool, Way
from suite.model import MIB

_START = 256 * MIB
_ALIGNMENT = 256
# Naming the resource saves RMM a look-up of the current one.
_ALLOCATE = "DeviceBuffer(size=n, mr=mr)"
_ARENA = f"mr = rmm.mr.ArenaMemoryResource(rmm.mr.CudaMemoryResource(), {_START})"
_POOL = f"mr = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), {_START})"
# Process-wide, so ways that take turns share the last arena. Its blocks are kept by stream.
_INSTALL = f"{_ARENA}; rmm.mr.set_current_device_resource(mr)"
# A blocking stream would add to the cost of every library's calls on the default stream.
_STREAM = "s = Stream(flags=rmm.pylibrmm.stream.CudaStreamFlags.NON_BLOCKING)"


class Rmm(Library):
    """RMM's arena and pool resources."""

    name = module = "rmm"
    pools = ("pool",)
    ways = (
        Way("allocate", _ALLOCATE, "arena", setup=_ARENA),
        Way("allocate", _ALLOCATE, "pool", setup=_POOL),
        Way("from_host", "to_device(a)", setup=_INSTALL),
        # RMM waits for the copy only on the default stream.
        Way("from_host", "to_device(a, s)", "own stream", "extra", f"{_INSTALL}; {_STREAM}"),
        Way("array_interface", "buf.__cuda_array_interface__"),
        Way("upload", "buf.copy_from_host(a)"),
        Way("download", "buf.copy_to_host(a)"),
        Way("download_new", "buf.copy_to_host()"),
    )

    def names(self) -> dict[str, Any]:
        from rmm.pylibrmm.device_buffer import DeviceBuffer, to_device
        from rmm.pylibrmm.stream import Stream

        return {
            "rmm": self.api,
            "DeviceBuffer": DeviceBuffer,
            "to_device": to_device,
            "Stream": Stream,
        }

    def device(self, nbytes: int) -> Any:
        return self.api.DeviceBuffer(size=nbytes, mr=self.api.mr.CudaMemoryResource())

    def pool(self, variant: str, cap: int | None) -> Pool:
        rmm, buffer = self.api, self.api.DeviceBuffer
        if cap is not None:
            cap -= cap % _ALIGNMENT
            rmm.set_logging_level(rmm.level_enum.off)  # running out is expected
        start = _START if cap is None else min(_START, cap)
        mr = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), start, cap)

        def close() -> None:
            nonlocal mr
            mr = None

        # The pool never shrinks, so its size is its peak.
        return Pool(lambda nbytes: buffer(size=nbytes, mr=mr), lambda: mr.pool_size(), close)
