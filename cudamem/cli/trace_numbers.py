"""The numbers of a trace, which a spreadsheet may have rewritten in its own locale."""

import math
import re

_NUMBER = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<separator>[,.' \u00a0\u2019\u202f])\d{3}(?:(?P=separator)\d{3})*"
    r"|\d+)(?:(?!(?P=separator))(?P<mark>[,.])(?P<decimals>\d+))?"
)
_EITHER = re.compile(r"[1-9]\d{0,2}([,.])\d{3}")  # thousands, or three decimals
_SECONDS = re.compile(r"[-+]?(?:\d+(?:[,.]\d*)?|[,.]\d+)(?:[eE][-+]?\d+)?")
_OTHER = {",": ".", ".": ","}


def _ambiguous(text: str, column: str) -> ValueError:
    return ValueError(
        f"{column} {text!r} could be in thousands or have decimals; "
        "save the trace with a decimal point and no thousands separators"
    )


class Numbers:
    """Reads one file's numbers. Those that it has been shown decide what `1,500` means there."""

    def __init__(self) -> None:
        self._decimal_marks: set[str] = set()

    def learn(self, text: str, *, whole: bool) -> None:
        """Note the decimal mark that a cell has, or that its thousands separator implies."""
        match = _NUMBER.fullmatch(text)
        if match is None or (_EITHER.fullmatch(text) and (not whole or text.endswith("000"))):
            return
        if mark := match["mark"] or _OTHER.get(match["separator"]):
            self._decimal_marks.add(mark)

    def whole(self, text: str, column: str) -> int:
        """Return a count, which may have thousands separators, or decimals that are zero."""
        value = int(text) if text.isdecimal() else self._formatted(text, column)
        if value >= 2**64:
            raise ValueError(f"{column} {text[:30]!r} is too large")
        return value

    def _formatted(self, text: str, column: str) -> int:
        match = _NUMBER.fullmatch(text)
        if match is None or int(match["decimals"] or 0):
            hint = "; a spreadsheet has rounded it" if "e+" in text.lower() else ""
            raise ValueError(f"{column} must be a whole number, not {text!r}{hint}")
        if either := _EITHER.fullmatch(text):
            marks = self._decimal_marks
            if either[1] in marks or (text.endswith("000") and not marks):
                raise _ambiguous(text, column)
        return int(re.sub(r"\D", "", match["whole"]))

    def seconds(self, text: str) -> float:
        """Return a time, which may have a decimal comma."""
        # With nothing else to go by, a point is what cudamem itself writes.
        if (either := _EITHER.fullmatch(text)) and (self._decimal_marks or {"."}) != {either[1]}:
            raise _ambiguous(text, "seconds")
        value = math.nan
        if _SECONDS.fullmatch(text):
            value = float(text.replace(",", "."))
        elif (match := _NUMBER.fullmatch(text)) and match["mark"]:
            value = float(re.sub(r"\D", "", match["whole"]) + "." + match["decimals"])
        if not math.isfinite(value):
            raise ValueError(f"seconds must be a number, not {text!r}")
        return value
