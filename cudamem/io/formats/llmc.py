"""llm.c token shards: 256 int32 (magic, version, token count, zeros), then the tokens."""

import struct

import numpy as np

from cudamem.io.formats.files import File, Stored

MAGICS = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
_VERSIONS = (1, 7)  # as written for GPT-2 and for Llama 3
_HEADER_BYTES = 1024


def read_header(file: File) -> Stored:
    """Return the tokens in an llm.c shard."""
    magic, version, count = struct.unpack_from(
        "<4sii", file.read(0, _HEADER_BYTES, "the llm.c header")
    )
    if version not in _VERSIONS:
        raise file.error(f"llm.c version {version} is unknown; versions 1 and 7 are read")
    stored = file.check(Stored(np.dtype(MAGICS[magic]), (count,), _HEADER_BYTES), "the tokens")
    if extra := file.size - _HEADER_BYTES - stored.nbytes:
        raise file.error(f"it has {extra} bytes after the {count} tokens that its header counts")
    return stored
