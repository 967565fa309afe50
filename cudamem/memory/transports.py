"""Keeping UCX and NCCL from sending the wrong bytes out of a pool's pages.

Both take an array for one driver allocation: they export its first page to another process, which
then uses the array's whole length.
"""

import os
import re

_UCX_LIBRARY = re.compile(rb"/libucp[-.]")
_UCX_IPC = {"cuda_ipc", "cuda"}  # the transport that exports, and the alias that includes it


def _ucx_is_loaded() -> bool:
    try:
        with open("/proc/self/maps", "rb") as maps:
            return _UCX_LIBRARY.search(maps.read()) is not None
    except OSError:  # UCX cannot run without that file either
        return False


def make_pages_safe() -> bool:
    """Turn that exporting off, and return False if UCX has been started or set up to use it."""
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    chosen = os.environ.get("UCX_TLS", "").strip() or "all"
    names = set(chosen.removeprefix("^").split(","))
    if chosen.startswith("^"):
        if names & _UCX_IPC:
            return True
    elif chosen != "all":
        return names.isdisjoint({*_UCX_IPC, "all"})
    if _ucx_is_loaded():
        return False
    os.environ["UCX_TLS"] = "^cuda_ipc" if chosen == "all" else f"{chosen},cuda_ipc"
    return True
