"""RMM's buffers on cudamem's pool. cuDF allocates from the same resource."""

import rmm

import cudamem as cm

cm.install("rmm")

buffer = rmm.DeviceBuffer.to_device(b"one pool for every library")
twin = buffer.copy()
print(twin.tobytes())
print(cm.get_pool().report())
