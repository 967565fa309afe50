"""cuda.core."""

from typing import Any

from suite.libraries.base import Library, Way

_KERNEL = """
from cuda.core import LaunchConfig, ObjectCode, launch
module = ObjectCode.from_ptx(code.PTX.encode())
kernel, config = module.get_kernel(code.NAME), LaunchConfig(grid=1, block=1)
"""


class CudaCore(Library):
    """cuda.core's buffers, which come from the driver's default pool."""

    name = "cuda-core"
    module = "cuda.core"
    ways = (
        Way("allocate", "allocate(n, stream=stream)"),
        Way("launch", "launch(stream, config, kernel, buf, other, count)", setup=_KERNEL),
        Way("dlpack", "buf.__dlpack__()", role="extra"),
    )

    def start(self) -> None:
        super().start()
        self._device = self.api.Device(0)
        self._device.set_current()
        self._stream = self._device.default_stream

    def names(self) -> dict[str, Any]:
        return {"allocate": self._device.memory_resource.allocate, "stream": self._stream}

    def device(self, nbytes: int) -> Any:
        return self._device.allocate(nbytes, stream=self._stream)

    def address(self, memory: Any) -> int:
        return int(memory.handle)
