from typing import final

@final
class GraphAccessSet: ...
