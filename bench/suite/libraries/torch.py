"""PyTorch."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from suite.libraries.base import Library, Pool, Way

_PINNED = "empty(n, dtype=uint8, pin_memory=True)"
_HOST = "host = from_numpy(a)"
_EMPTY_CACHE = "torch._C._host_emptyCache()"
_RING = "epoch = pinned_ring(from_numpy(source), n, {})"
_RING_SLOTS = 4
_WORKERS = 8


class Torch(Library):
    """PyTorch's caching allocator, with and without expandable segments."""

    name = module = "torch"
    slow_import = True
    pools = ("default", "expandable")
    ways = (
        Way("allocate", "empty(n, dtype=uint8, device=gpu)"),
        Way("allocate_pinned", _PINNED),
        Way("from_host", "from_numpy(a).to(gpu)"),
        Way("from_host", "from_numpy(a).to(gpu, non_blocking=True)", "non_blocking", "extra"),
        Way("array_interface", "buf.__cuda_array_interface__"),
        Way("dlpack", "buf.__dlpack__()"),
        Way("upload", "buf.copy_(host)", setup=_HOST),
        Way("upload", "buf.copy_(host.pin_memory())", "pin_memory", setup=_HOST),
        Way("download", "host.copy_(buf)", setup=_HOST),
        Way("download", f"host.copy_({_PINNED}.copy_(buf))", "pin_memory", setup=_HOST),
        Way("download_new", "buf.cpu().numpy()"),
        Way("own_upload", "host.cuda()", "cuda", setup=_HOST),
        Way("own_upload", "buf.copy_(host)", "copy_in", setup=_HOST),
        Way("own_download", "buf.cpu()", "cpu"),
        Way("own_download", "host.copy_(buf)", "copy_out", setup=_HOST),
        Way("pin", _PINNED, reset=_EMPTY_CACHE),
        Way("batches", "epoch()", "pinned ring", setup=_RING.format("uint8")),
        # index_select shares whole rows out among its threads only if they have few elements.
        Way("batches", "epoch()", "pinned ring as int64", "extra", _RING.format("torch.int64")),
        Way(
            "few_batches",
            "(batch.to(gpu, non_blocking=True) for (batch,) in loader)",
            "DataLoader",
            setup="loader = data_loader(from_numpy(source), n)",
            reset="loader = None",
        ),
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
            "pinned_ring": self._pinned_ring,
            "data_loader": self._data_loader,
        }

    def _pinned_ring(self, source: Any, size: int, dtype: Any) -> Callable[[], Iterator[Any]]:
        """Return a hand-tuned loader, which gathers the rows as `dtype`."""
        torch = self.api
        rows, ring = source.flatten(1).view(dtype), []
        for _ in range(_RING_SLOTS):
            slot = torch.empty((size, *source.shape[1:]), dtype=source.dtype, pin_memory=True)
            ring.append((slot, slot.flatten(1).view(dtype), torch.cuda.Event()))

        def epoch() -> Iterator[Any]:
            for step, indices in enumerate(torch.randperm(len(rows)).split(size)):
                slot, gathered, copied = ring[step % _RING_SLOTS]
                copied.synchronize()
                torch.index_select(rows, 0, indices, out=gathered)
                batch = slot.to("cuda", non_blocking=True)
                copied.record()
                yield batch

        return epoch

    def _data_loader(self, source: Any, size: int) -> Any:
        """Return a DataLoader whose workers index a whole batch at once, not row by row."""
        data = self.api.utils.data
        dataset = data.TensorDataset(source)
        return data.DataLoader(
            dataset,
            batch_size=None,
            sampler=data.BatchSampler(data.RandomSampler(dataset), size, drop_last=False),
            num_workers=_WORKERS,
            persistent_workers=True,
            pin_memory=True,
            multiprocessing_context="fork",
        )

    def device(self, nbytes: int) -> Any:
        return self.api.empty(nbytes, dtype=self.api.uint8, device="cuda")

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
