from typing import final

from cudamem.buffers.base import Buffer

@final
class ForeignArray(Buffer): ...
