"""cuda.core's buffers on cudamem's pool."""

from cuda.core import Device

import cudamem as cm

cm.install("cuda.core")

device = Device()
device.set_current()
stream = device.create_stream()

buffer = device.allocate(2**20, stream=stream)
buffer.fill(7, stream=stream)
stream.sync()
print(cm.from_dlpack(buffer).to_host()[:4])
print(cm.get_pool().report())
buffer.close(stream)
