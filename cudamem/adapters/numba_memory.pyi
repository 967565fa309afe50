from typing import Any, final

from typing_extensions import disjoint_base

from cudamem.adapters.client import Client, ClientMemory

@disjoint_base
class Memory(ClientMemory):
    context: Any
    @property
    def device_pointer(self) -> Any: ...
    @property
    def handle(self) -> Any: ...
    @property
    def _cuda_memsize_(self) -> int: ...

@final
class Lender:
    def __new__(
        cls, client: Client, device: int, context: object, kind: type[Memory]
    ) -> Lender: ...
    def lend(self, size: int) -> Memory: ...
