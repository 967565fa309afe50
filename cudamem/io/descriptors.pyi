import sys
from typing import final

from cudamem.io.formats.files import Identity

@final
class OpenFile:
    def __new__(cls, path: str, identity: Identity | None) -> OpenFile: ...
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...

def map_whole(path: str, descriptor: int) -> OpenFile: ...
