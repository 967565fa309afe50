"""Choosing the file that `cudamem plot` writes, so that nothing but a picture is replaced."""

import errno
import gzip
import os
import re
import zlib
from pathlib import Path

# How each kind begins. Raw pixels have no signature, so such a file is never replaced.
_SIGNATURES = {
    "png": rb"\x89PNG\r\n",
    "jpg jpeg": rb"\xff\xd8\xff",
    "tif tiff": rb"II\*\0|MM\0\*",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF.{4}WEBP",
    "avif": rb".{4}ftypavif",
    "pdf": rb"%PDF-",
    "ps eps": rb"%!PS-Adobe",
    "svg": rb"(?:\s|<[?!][^>]*>)*<svg\b",
    "pgf": rb"%% Creator: Matplotlib",
}


def _is_picture(path: str, kind: str) -> bool:
    try:
        with gzip.open(path) if kind == "svgz" else open(path, "rb") as file:
            head = file.read(1024)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return False
    return any(
        kind.removesuffix("z") in kinds.split() and re.match(signature, head, re.DOTALL)
        for kinds, signature in _SIGNATURES.items()
    )


def choose_output(trace: str, output: str | None) -> tuple[str, str]:
    """Return the path and the kind of a trace's picture. Raise if another file would be lost."""
    output = output or os.path.splitext(trace.removesuffix(".gz"))[0] + ".png"
    kind = os.path.splitext(output)[1][1:].lower()
    if not (kind or Path(output).is_char_device() or Path(output).is_fifo()):
        output += ".png"
    kind = kind or "png"
    if os.path.isfile(output) and os.path.getsize(output):
        if os.path.samefile(output, trace):
            cause = "the picture would replace the trace; name another file with -o"
            raise FileExistsError(errno.EEXIST, cause, output)
        if not _is_picture(output, kind):
            cause = f"this is not a .{kind} picture; name another file with -o, or remove it"
            raise FileExistsError(errno.EEXIST, cause, output)
    return output, kind
