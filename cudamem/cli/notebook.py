"""`%load_ext cudamem` and `%unload_ext cudamem`, for IPython and Jupyter."""

import os

from _cudamem_startup.libraries import BY_DEFAULT
from cudamem.adapters.registry import install, uninstall
from cudamem.cli import children

_former: dict[str, str | None] = {}  # the variables that loading has changed


def load_ipython_extension(shell: object) -> None:
    """Do what `cudamem run` does, for this session and the processes that it starts."""
    install()
    inherited = os.environ.get("CUDAMEM_INSTALL", "").strip()
    for name, value in children.variables(inherited or "all").items():
        _former.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def unload_ipython_extension(shell: object) -> None:
    """Undo `load_ipython_extension`. Live arrays stay valid."""
    uninstall(*BY_DEFAULT)
    while _former:
        name, value = _former.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
