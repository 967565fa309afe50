"""A writer for torch.distributed.checkpoint that moves the bytes with cudamem."""

import errno
import fnmatch
import io
import itertools
import os
import pickle
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import (
    FileSystemWriter,
    Metadata,
    SavePlan,
    SavePlanner,
    filesystem,
)
from torch.distributed.checkpoint.storage import WriteResult

from cudamem.driver.runtime_lock import fork_safe
from cudamem.io import dcp_staging
from cudamem.io.atomic import write_atomically
from cudamem.io.contents import readable
from cudamem.io.gpu_views import Array
from cudamem.io.writing import write_arrays

# With a stager other than ours, saves to one folder may overlap, each on its own thread.
_numbers = itertools.count(1)
# Its number, its job's tag, and the files that were there when it began.
_this_save = threading.local()
_latest: dict[str, int] = fork_safe({})  # the number of the save that each metadata file is from
_finishing = threading.Lock()
_METADATA = re.compile(r"(__\d+)?\.metadata")  # of all ranks, or of one


def _unlock() -> None:
    global _finishing
    _finishing = threading.Lock()


os.register_at_fork(after_in_child=_unlock)


class _AroundTheGap(io.RawIOBase):
    """Keeps what is written before a seek, and what is written after it."""

    def __init__(self) -> None:
        self.parts = [bytearray()]

    def write(self, data: Any) -> int:
        self.parts[-1] += data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.parts.append(bytearray())
        return offset


def _bytes(data: bytes | bytearray | memoryview) -> Array:
    return np.frombuffer(data, np.uint8)


@lru_cache(4096)
def _envelope(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return what `torch.save` writes before and after the bytes of a contiguous tensor."""
    file = _AroundTheGap()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), file)  # which is never touched
    before, after = map(_bytes, file.parts)
    return before, after


def _serialized(data: Any) -> list[Array]:
    """Return an item as the stock writer stores it."""
    if isinstance(data, io.BytesIO):
        return [_bytes(data.getbuffer())]
    if data.numel():
        with suppress(TypeError, BufferError):  # as for a quantized tensor
            array = readable(data)
            before, after = _envelope(data.dtype, tuple(data.shape))
            return [before, array, after]
    file = io.BytesIO()
    torch.save(data.detach().to("cpu", copy=True), file)
    return [_bytes(file.getbuffer())]


def _job_tag() -> str | None:
    """Return a name that only this job's ranks have, or None if it has one rank. No rank waits."""
    group = torch.distributed
    if not group.is_initialized() or group.get_world_size() == 1:
        return None
    store = group.distributed_c10d._get_default_store()
    return str(store.compare_set("cudamem/dcp/job", "", os.urandom(4).hex()).decode())


def _earlier_parts(names: set[str], rank: int, job: str | None) -> Iterator[str]:
    """Yield the metadata files that a rank which saves by itself could not replace in one step."""
    # A faster rank may already have finished this save. Its data file then has the job's tag.
    tagged = {name.rpartition("_")[0] for name in names if job and f"_{job}" in name}
    for name in sorted(names):
        if found := _METADATA.fullmatch(name):
            own = found[1] in (None, f"__{rank}")
            if not (job is None if own else found[1] in tagged):
                yield name


class Writer(FileSystemWriter):  # type: ignore[misc]
    """Writes the folder `path` for `torch.distributed.checkpoint.save` and `async_save`.

    The files are those of `FileSystemWriter`. A checkpoint that is in the folder stays whole until
    the new one is complete, and is then deleted. With `use_collectives=False`, several ranks cannot
    replace a checkpoint in one step, so they raise FileExistsError for a folder that has one.
    """

    _synchronize_after_execute = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)

    def _own_prefix(self) -> str:
        """Without collectives, each rank has a checkpoint of its own in the folder."""
        return "" if getattr(self, "use_collectives", True) else f"__{self.rank}"

    def stage(self, state_dict: dict[str, Any]) -> Any:
        """Return a snapshot of `state_dict`, once the previous `async_save` has finished."""
        return dcp_staging.stage(state_dict)

    def synchronize_staging(self) -> None:
        """Note the thread that `async_save` has just given the snapshot to."""
        dcp_staging.note_handover()

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Make the folder, or see that the checkpoint in it can be replaced."""
        dcp_staging.await_earlier_saves()
        self.path.mkdir(parents=True, exist_ok=True)
        _this_save.number, _this_save.older = next(_numbers), set(os.listdir(self.path))
        _this_save.job = _job_tag() if self._own_prefix() else None
        if self._own_prefix():
            for name in _earlier_parts(_this_save.older, self.rank, _this_save.job):
                cause = (
                    "with use_collectives=False the ranks cannot replace a checkpoint in one step, "
                    "so save to a new folder; this one has an earlier checkpoint"
                )
                raise FileExistsError(errno.EEXIST, cause, str(self.path / name))
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Leave the plans alone, since each rank names its own file."""
        return plans

    def write_data(
        self, plan: SavePlan, planner: SavePlanner
    ) -> "torch.futures.Future[list[WriteResult]]":
        """Write this rank's items to a file with a new name. It is on the disk on return."""
        rank, job = getattr(self, "rank", None) or 0, _this_save.job
        name = f"__{rank}_{job or ''}{os.urandom(8).hex()}.distcp"
        arrays, results, offset = [], [], 0
        for item in plan.items:
            parts = _serialized(planner.resolve_data(item))
            length = sum(part.nbytes for part in parts)
            place = filesystem._StorageInfo(name, offset, length)
            results.append(WriteResult(item.index, length, place))
            arrays += parts
            offset += length
        if arrays or job:
            write_atomically(str(self.path / name), partial(write_arrays, arrays))
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Replace the metadata in one step, and then delete the earlier checkpoint's files."""
        places = {result.index: result.storage_data for rank in results for result in rank}
        metadata.storage_data, metadata.storage_meta = places, self.storage_meta()
        if hasattr(metadata, "version"):
            metadata.version = filesystem.CURRENT_DCP_VERSION
        prefix = self._own_prefix()
        write = partial(write_arrays, [_bytes(pickle.dumps(metadata))])
        files = {place.relative_path for place in places.values()}
        target = os.path.realpath(self.path / f"{prefix}.metadata")
        with _finishing:
            if _this_save.number < _latest.get(target, 0):  # a later save has overtaken it
                unused = files
            else:
                write_atomically(target, write)
                _latest[target] = _this_save.number
                # Metadata of the other kind names the same files, and a load prefers the shared.
                patterns = f"{prefix or '_'}_*.distcp", ".metadata" if prefix else "__*.metadata"
                unused = {
                    name for each in patterns for name in fnmatch.filter(_this_save.older, each)
                }
                unused -= files
        for name in unused:
            with suppress(OSError):  # the checkpoint is complete all the same
                (self.path / name).unlink()
