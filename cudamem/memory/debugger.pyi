from typing import final

from cudamem.runtime.stream import Stream

@final
class Debugger:
    def __init__(self, stream: Stream) -> None: ...
