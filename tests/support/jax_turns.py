"""JAX and cudamem take turns with a large block. Prints, as JSON, the GiB that each then holds.

With `--cache`, JAX keeps what it frees. The figures are this process's own, so others may share the
device.
"""

import contextlib
import gc
import json
import sys
import time

import jax
import jax.numpy as jnp

import cudamem as cm
from support import GIB, MIB

COUNT = 2 * GIB // 4
CACHE = "--cache" in sys.argv

if jax.default_backend() != "gpu":
    sys.exit(print("null"))
device, ours, theirs = cm.Device(), cm.get_pool(), cm.DriverMemPool.default()
ours.release_threshold = 0
if CACHE:
    theirs.release_threshold = None  # only now, since JAX sets it as it starts
small = jnp.arange(1024)
held, values = [], []


def note(step):
    sizes = (pool.stats().reserved_current for pool in (theirs, ours))
    held.append([step, *(round(size / GIB) for size in sizes)])


def wait_until_jax_has_freed():
    """It frees from a thread of its own."""
    deadline = time.monotonic() + 20
    while jax.devices()[0].memory_stats()["bytes_in_use"] > GIB and time.monotonic() < deadline:
        time.sleep(0.01)


for turn in (1, 2):
    array = jax.jit(lambda first: jnp.arange(COUNT, dtype="int32") + first)(turn)
    array.block_until_ready()
    note("JAX computes")
    values.append(cm.asbuffer(array)[-2:].to_host().tolist())
    device.synchronize()  # which ends cudamem's hold on the array
    gc.collect()
    del array
    wait_until_jax_has_freed()
    if CACHE:
        note("JAX caches")
        # The driver refuses this at once, so cudamem is short without filling the device.
        with contextlib.suppress(cm.OutOfMemoryError):
            cm.DeviceBuffer.unpooled(device.total_memory - 2 * MIB)
    else:
        device.synchronize()

    with cm.DeviceBuffer.full(COUNT, -turn, "int32") as buf:
        note("cudamem fills")
        values.append(buf[-2:].to_host().tolist())
    device.synchronize()
    note("both are done")

values.append(int(small.sum()))
print(json.dumps({"held": held, "values": values}))
