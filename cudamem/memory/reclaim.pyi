from typing import final

@final
class Loan:
    def close(self) -> None: ...
