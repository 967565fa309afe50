"""Telling a file's format by its first bytes."""

import re
from enum import Enum

from cudamem.io.formats import llmc, megatron, npy, pytorch, zips
from cudamem.io.formats.containers import refuse_containers
from cudamem.io.formats.files import File


class Format(Enum):
    """What a file holds. Each value is how a message calls it."""

    NPY = "a .npy file"
    SAFETENSORS = "a safetensors file"
    LLMC = "an llm.c token shard"
    MEGATRON = "a Megatron or fairseq index"
    ZIP = "a zip archive"
    OLD_TORCH = "a file of torch.save's old format"
    RAW = "a file with no known header"


CHECKPOINTS = Format.SAFETENSORS, Format.ZIP, Format.OLD_TORCH  # those that name their arrays

# Raw data can begin with anything, so this is long enough to make an accident remote.
_SAFETENSORS = re.compile(rb'.{5}\0{3}\s*\{\s*(?:"[^\0-\x08]{8}|\}\s*\Z)', re.DOTALL)


def sniff(file: File, *, archives: bool = False) -> Format:
    """Return the file's format, or raise if it is a known one that cannot be read in place.

    Without `archives`, that includes those of np.savez and torch.save, which `Catalog` lists.
    """
    head = file.head
    if head.startswith(npy.MAGIC):
        return Format.NPY
    if _SAFETENSORS.match(head):
        return Format.SAFETENSORS
    if head.startswith(megatron.MAGICS):
        return Format.MEGATRON
    if head[:4] in llmc.MAGICS:
        return Format.LLMC
    if archives and head.startswith(zips.MAGICS):
        return Format.ZIP
    if archives and head.startswith(pytorch.LEGACY_MAGIC):
        return Format.OLD_TORCH
    refuse_containers(file)
    return Format.RAW
