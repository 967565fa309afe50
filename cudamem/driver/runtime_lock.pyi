from typing import TypeVar

_Table = TypeVar("_Table")

def fork_safe(table: _Table) -> _Table: ...
