"""Does the job of `cudamem.pth` where Python does not read that file.

`cudamem run` puts this folder on PYTHONPATH for an editable install, or one made with `--target`.
Any Python that the program starts runs this, so it keeps to syntax that all of them know.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

if sys.version_info >= (3, 10):  # noqa: UP036
    try:
        import _cudamem_startup
    except ImportError:  # this environment has no cudamem
        pass
    else:
        _cudamem_startup.start()

# Hand over to the module that this one hides. If there is none, `site` ignores the error.
_this = sys.modules.pop("sitecustomize")  # Python 2 would clear a module that nothing refers to
__import__("sitecustomize")
