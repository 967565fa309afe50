"""The exceptions that stand for driver failures."""


class CudaError(RuntimeError):
    """A CUDA operation failed. `code` is the driver's status and `name` its name in cuda.h."""

    __module__ = "cudamem"
    code: int = 999
    name: str = "CUDA_ERROR_UNKNOWN"

    def __init__(self, message: str = "", code: int | None = None, name: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code
        if name is not None:
            self.name = name


class OutOfMemoryError(CudaError, MemoryError):
    """The device, the host or a pool's limit lacks the room."""

    __module__ = "cudamem"
    code = 2
    name = "CUDA_ERROR_OUT_OF_MEMORY"


class DriverNotFoundError(CudaError):
    """There is no usable NVIDIA driver, or it sees no GPU."""

    __module__ = "cudamem"
    code = 100
    name = "CUDA_ERROR_NO_DEVICE"


class NotSupportedError(CudaError):
    """This driver or device cannot do what was asked."""

    __module__ = "cudamem"
    code = 801
    name = "CUDA_ERROR_NOT_SUPPORTED"
