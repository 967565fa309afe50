from typing import final

@final
class HostSide: ...
