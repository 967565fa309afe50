from collections.abc import Sequence
from typing import final

from cudamem.data.columns import Column

@final
class Storage:
    def __new__(cls, columns: Sequence[Column], shuffled: bool) -> Storage: ...
    def check_files(self) -> None: ...
