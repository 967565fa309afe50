"""cudamem, with its default settings."""

from collections.abc import Iterator
from typing import Any

from suite.libraries.base import Guest, Library, Pool, Way
from suite.libraries.torch import Torch
from suite.model import Role

_WAIT = "; buf.stream.synchronize()"
_KERNEL = "kernel, config = cm.Module.from_ptx(code.PTX).function(code.NAME), cm.LaunchConfig(1, 1)"
_LOADER = "loader = cm.data.Loader(source, n, shuffle=True)"
_CLOSE = "loader.close()"
_SLEEPERS = "pool = cm.MemPool(); buffers = [pool.allocate(n) for _ in range(count)]"
_SOURCES = {
    "tensors_from_file": "source",
    "packed": "data.Packed(data.Documents(source), length)",
    "packed_whole": "data.Packed(data.Documents(source), length, split=False)",
    "padded": "data.Padded(data.Documents(source), length, multiple=8)",
}


def _loaders(module: str, output: str, role: Role) -> Iterator[Way]:
    for work, source in _SOURCES.items():
        loader = f"data.Loader({source}, n, shuffle=True, output={output!r})"
        yield Way(work, "loader", "", role, f"data = {module}.data; loader = {loader}", _CLOSE)


class Cudamem(Library):
    """The subject."""

    name = module = "cudamem"
    role = "subject"
    simulates = True
    pools = ("",)
    ways = (
        Way("allocate", "DeviceBuffer(n)"),
        Way("allocate", "pool.allocate(n)", "pool.allocate", "shown", "pool = cm.get_pool()"),
        Way("allocate_pinned", "PinnedHostBuffer(n)"),
        Way("from_host", "DeviceBuffer.from_host(a)"),
        Way("launch", "kernel.launch(config, buf, other, count)", setup=_KERNEL),
        Way("array_interface", "buf.__cuda_array_interface__"),
        Way("dlpack", "buf.__dlpack__()"),
        Way("upload", "buf.copy_from(a)" + _WAIT),
        Way("upload_async", "buf.copy_from_async(a)" + _WAIT),
        Way("upload_strided", "buf.copy_from(a)" + _WAIT),
        Way("download", "buf.copy_to(a)"),
        Way("download_async", "buf.copy_to_async(a)" + _WAIT),
        Way("download_new", "buf.to_host()"),
        Way("pin", "PinnedHostBuffer(n)", reset="cm.pinned_pool().trim_to(0)"),
        Way("sleep", "pool.sleep()", setup=_SLEEPERS, reset="pool.wake()"),
        Way("sleep_pinned", "pool.sleep(pinned=True)", setup=_SLEEPERS, reset="pool.wake()"),
        Way("load_npy", "cm.load(path)"),
        Way("load_safetensors", "cm.load(path)"),
        Way("batches", "loader", setup=_LOADER, reset=_CLOSE),
        Way("batches_from_file", "loader", "from a file", "shown", _LOADER, _CLOSE),
        *_loaders("cm", "cudamem", "shown"),
    )

    def names(self) -> dict[str, Any]:
        cm = self.api
        return {"cm": cm, "DeviceBuffer": cm.DeviceBuffer, "PinnedHostBuffer": cm.PinnedHostBuffer}

    def device(self, nbytes: int) -> Any:
        return self.api.DeviceBuffer(nbytes)

    def pool(self, variant: str, cap: int | None) -> Pool:
        pool = self.api.MemPool(max_size=cap)
        return Pool(
            pool.allocate,
            lambda: pool.stats().reserved_high,
            pool.close,
            exhausted=self.api.OutOfMemoryError,
        )


class CudamemTorch(Guest):
    """cudamem's loader, giving PyTorch tensors."""

    name, module = "cudamem-torch", "cudamem"
    role = "shown"
    host = Torch()
    ways = (
        Way(
            "batches",
            "loader",
            setup="loader = cudamem.data.Loader(source, n, shuffle=True, output='torch')",
            reset=_CLOSE,
        ),
        *_loaders("cudamem", "torch", "subject"),
    )
