from typing import Any

def array(
    obj: Any,
    dtype: Any = None,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    blocking: bool = False,
) -> Any: ...
def get(
    self: Any, stream: Any = None, order: str = "C", out: Any = None, blocking: bool = True
) -> Any: ...
def set(self: Any, arr: Any, stream: Any = None) -> None: ...
def obstacle() -> str | None: ...
def route_copies(routing: bool) -> None: ...
