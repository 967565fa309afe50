"""The importer's side: mapping what a grant stands for.

All handles of one root buffer share a mapping and its lease. So their bytes have one address here,
and operations on slices that overlap are ordered like any others.
"""

import threading
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

from cudamem.driver.runtime_lock import fork_safe
from cudamem.ipc.links import RemoteLease
from cudamem.ipc.mappings import (
    AllocationMapping,
    KeepAlive,
    PageMapping,
    PoolMapping,
    context_key,
    release_finished,
)
from cudamem.ipc.wire import Grant, Kind

_MAPPINGS: dict[int, type[PageMapping | AllocationMapping | PoolMapping]] = {
    Kind.PAGES: PageMapping,
    Kind.ALLOCATION: AllocationMapping,
    Kind.DRIVER_POOL: PoolMapping,
}

_lock = threading.RLock()  # never held while waiting for an exporter
_mapped = fork_safe(WeakValueDictionary[tuple[bytes, int, int], KeepAlive]())
_opened = fork_safe(WeakSet[KeepAlive]())


class Import(NamedTuple):
    """One opened handle, for the bytes from `start` to `end` of a root buffer."""

    grant: Grant
    ordinal: int
    context: int  # its key; after a reset, the addresses may be another buffer's
    root: int  # the address that the root's first byte has here
    start: int
    end: int
    mapping: KeepAlive


def _fetch_pages(mapping: PageMapping, lease: RemoteLease, skew: int, start: int, end: int) -> None:
    """Map the pages under some bytes of a root buffer that begins `skew` bytes into them."""
    while (start := mapping.mapped_until(skew + start) - skew) < end:
        with lease.pages(start, end) as pages, _lock:
            for page in pages:
                mapping.add(*page)


def open_import(grant: Grant, ordinal: int, start: int, end: int, deadline: float) -> KeepAlive:
    """Map some of a grant's bytes on a device. The result holds an Import, and keeps it valid."""
    release_finished()
    context = context_key(ordinal)
    key = grant.address, grant.serial, context
    lease = RemoteLease(grant, deadline)
    hold = KeepAlive(None, lease.release)  # ends with this call, unless a new mapping keeps it
    try:
        with lease.open() as (description, descriptors), _lock:
            shared = _mapped.get(key)
            if shared is None:
                mapping = _MAPPINGS[description.kind](ordinal, hold)
                shared = KeepAlive(mapping, mapping.release, mapping.waits_for_device)
                mapping.open(description, descriptors, grant.address)
                _mapped[key] = shared
        if description.kind == Kind.PAGES:
            _fetch_pages(shared.held, lease, description.offset, start, end)
        root = shared.held.base + description.offset
        keep_alive = KeepAlive(Import(grant, ordinal, context, root, start, end, shared))
    finally:
        shared = None  # a traceback must not keep the exporter's memory
        del hold
    with _lock:
        _opened.add(keep_alive)
    return keep_alive


def import_at(address: int, nbytes: int) -> Import | None:
    """Return the import that these bytes lie in, under whatever name they were reached."""
    with _lock:
        for keep_alive in _opened:
            found: Import = keep_alive.held
            inside = found.start <= address - found.root <= found.end - nbytes
            if inside and found.context == context_key(found.ordinal):
                return found
    return None
