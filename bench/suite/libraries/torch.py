"""PyTorch."""

import os
from typing import Any

from suite.libraries.base import Library, Pool, Way

_PINNED = "empty(n, dtype=uint8, pin_memory=True)"
_HOST = "host = from_numpy(a)"
_EMPTY_CACHE = "torch._C._host_emptyCache()"
_REGISTER = "configure('pinned_use_cuda_host_register:True,pinned_num_register_threads:8')"


class Torch(Library):
    """PyTorch's caching allocator, with and without expandable segments."""

    name = module = "torch"
    slow_import = True
    pools = ("default", "expandable")
    ways = (
        Way("allocate", "empty(n, dtype=uint8, device=gpu)"),
        Way("allocate_pinned", _PINNED),
        Way("memset", "buf.fill_(1)"),
        Way("pinned_upload", "buf.copy_(pin, non_blocking=True)"),
        Way("from_host", "from_numpy(a).to(gpu)"),
        Way("from_host", "from_numpy(a).to(gpu, non_blocking=True)", "non_blocking", "extra"),
        Way("array_interface", "buf.__cuda_array_interface__"),
        Way("dlpack", "buf.__dlpack__()"),
        Way("upload", "buf.copy_(host)", setup=_HOST),
        Way("upload", "buf.copy_(host.pin_memory())", "pin_memory", setup=_HOST),
        Way("download", "host.copy_(buf)", setup=_HOST),
        Way("download", f"host.copy_({_PINNED}.copy_(buf))", "pin_memory", setup=_HOST),
        Way("download_new", "buf.cpu().numpy()"),
        Way("pin", _PINNED, reset=_EMPTY_CACHE),
        # Last, because the setting stays for the rest of the process.
        Way("pin", _PINNED, "host_register", "extra", _REGISTER, _EMPTY_CACHE),
    )

    def load(self) -> str:
        # The caller's settings would blur the two pools' labels.
        for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            os.environ.pop(variable, None)
        return super().load()

    def start(self) -> None:
        super().start()
        self.api.cuda.init()

    def _configure(self, settings: str) -> None:
        newer = getattr(self.api._C, "_accelerator_setAllocatorSettings", None)
        (newer or self.api.cuda.memory._set_allocator_settings)(settings)

    def names(self) -> dict[str, Any]:
        torch = self.api
        return {
            "torch": torch,
            "empty": torch.empty,
            "from_numpy": torch.from_numpy,
            "uint8": torch.uint8,
            "gpu": torch.device("cuda", 0),
            "configure": self._configure,
        }

    def device(self, nbytes: int) -> Any:
        return self.api.empty(nbytes, dtype=self.api.uint8, device="cuda")

    def pinned(self, nbytes: int) -> Any:
        return self.api.empty(nbytes, dtype=self.api.uint8, pin_memory=True)

    def address(self, memory: Any) -> int:
        return memory.data_ptr()

    def pool(self, variant: str, cap: int | None) -> Pool:
        torch, expandable = self.api, variant == "expandable"
        empty, uint8, gpu = torch.empty, torch.uint8, torch.device("cuda", 0)
        self._configure(f"expandable_segments:{expandable}")
        if cap is not None:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(cap / total, 1.0))
        torch.cuda.reset_peak_memory_stats()

        def reserved_high() -> int:
            segments = torch.cuda.memory_snapshot()
            if any(s.get("is_expandable", expandable) != expandable for s in segments):
                raise RuntimeError(f"PyTorch ignored expandable_segments:{expandable}")
            return torch.cuda.max_memory_reserved()

        def close() -> None:
            torch.cuda.empty_cache()
            if cap is not None:
                torch.cuda.set_per_process_memory_fraction(1.0)

        return Pool(
            lambda nbytes: empty(nbytes, dtype=uint8, device=gpu),
            reserved_high,
            close,
            exhausted=torch.cuda.OutOfMemoryError,
        )
