"""The groups of rows.

A group is a module with two functions, neither of which touches the GPU: `rows(settings)` gives its
rows and their targets, and `cases(library, settings)` gives what one library measures for them.
"""

from suite.groups import (
    calls,
    copies,
    data,
    dropin,
    footprint,
    memory,
    overlap,
    pool,
    restoring,
    saving,
    startup,
    sweep,
    transfers,
    untouched,
)

GROUPS = {
    "calls": calls,
    "startup": startup,
    "transfers": transfers,
    "data": data,
    "saving": saving,
    "restoring": restoring,
    "overlap": overlap,
    "sweep": sweep,
    "footprint": footprint,
    "pool": pool,
    "dropin": dropin,
    "memory": memory,
    "untouched": untouched,
    "copies": copies,
}
