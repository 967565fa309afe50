"""The environment variables by which the Python processes that this one starts inherit cudamem."""

import os
import site
from pathlib import Path

import _cudamem_startup

_SITECUSTOMIZE_FOLDER = str(Path(_cudamem_startup.__file__).with_name("site"))


def reads_pth_file() -> bool:
    """Return whether this interpreter runs `cudamem.pth` when it starts."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return any(Path(folder, "cudamem.pth").is_file() for folder in site.getsitepackages() + user)


def variables(libraries: str) -> dict[str, str]:
    """Return the variables to set, for a list of libraries as `CUDAMEM_INSTALL` takes it."""
    found = {"CUDAMEM_INSTALL": libraries}
    if not reads_pth_file():
        path = os.environ.get("PYTHONPATH")
        others = [e for e in path.split(os.pathsep) if e != _SITECUSTOMIZE_FOLDER] if path else []
        found["PYTHONPATH"] = os.pathsep.join([_SITECUSTOMIZE_FOLDER, *others])
    return found
