from typing import final

from cudamem.data.columns import Column

@final
class Storage:
    def __new__(cls, file_bytes: int) -> Storage: ...
    @property
    def on_disk(self) -> bool: ...
    def check_files(self) -> None: ...

@final
class OpenColumn:
    def __new__(cls, storage: Storage, column: Column, scattered: bool) -> OpenColumn: ...
