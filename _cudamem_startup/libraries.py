"""The libraries that can allocate from cudamem, and installing into each when it is imported."""

import sys
from importlib import import_module

from _cudamem_startup import imports


class Adapter:
    """A module of `cudamem.adapters`, and the module whose import shows that a program needs it.

    `package` is what to look for on the path, if importing the parents of `trigger` is too slow.
    """

    def __init__(self, library: str, module: str, trigger: str, package: str = "") -> None:
        self.library = library
        self.module = f"cudamem.adapters.{module}"
        self.trigger = trigger
        self.package = package or trigger
        # A program may import the adapter, which imports its library, so both are waited for.
        self._modules = trigger, self.module

    def install_on_import(self, required: bool = False) -> None:
        """Install when the library is imported, or now if it has been.

        A failure ends the program if the library is `required`, and is otherwise one line.
        """
        imports.after(self._modules, lambda: self._install(required))

    def stop_waiting(self) -> None:
        """Cancel `install_on_import`."""
        imports.cancel(self._modules)

    def _install(self, required: bool) -> None:
        version = getattr(sys.modules[self.trigger], "version", None)
        if self.library == "torch" and getattr(version, "cuda", None) is None:
            return  # it is built for the CPU, or for another make of GPU
        try:
            import_module("cudamem.adapters.registry").install_adapter(self)
        except Exception as error:
            # Raised from the program's import, it could be taken for a missing library.
            if required:
                raise SystemExit(f"cudamem: cannot install into {self.library}: {error}") from None
            say(f"cudamem: {self.library} keeps its own allocator: {error}")


ADAPTERS = (
    Adapter("cupy", "cupy", "cupy"),
    Adapter("numba", "numba", "numba.cuda", package="numba"),
    Adapter("numba", "numba_cuda_mlir", "numba_cuda_mlir"),
    Adapter("torch", "torch", "torch"),
    Adapter("cuda.core", "cuda_core", "cuda.core"),
    Adapter("rmm", "rmm", "rmm"),
)
LIBRARIES = {
    name: [adapter for adapter in ADAPTERS if adapter.library == name]
    for name in (adapter.library for adapter in ADAPTERS)
}
BY_DEFAULT = ("cupy", "numba", "torch")


def say(text: str) -> None:
    """Print to stderr in one write, so that other processes' lines do not land inside."""
    try:
        sys.stderr.write(text + "\n")
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):  # there is none, or it is closed
        pass


def check_names(names: tuple[str, ...]) -> None:
    """Raise unless each of `names` is a library that cudamem knows."""
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a library's name must be a str, not {type(name).__name__}")
        if name not in LIBRARIES:
            raise ValueError(f"unknown library {name!r}; choose from {', '.join(LIBRARIES)}")


def parse(text: str) -> dict[str, bool]:
    """Return the libraries in a list such as "all,rmm", and whether each was given by name."""
    words = [word.strip() for word in text.split(",")]
    names = tuple(word for word in words if word != "all")
    try:
        check_names(names)
    except ValueError as error:
        raise ValueError(f"{error}, or all") from None
    return dict.fromkeys(BY_DEFAULT if "all" in words else (), False) | dict.fromkeys(names, True)
