"""A run's results, as they come in."""

import dataclasses
import datetime
import statistics
from typing import Any

from suite import table
from suite.documents import FORMAT_VERSION, Document
from suite.model import Cell, Row
from suite.verdicts import judge


def catalogue(rows: dict[str, list[Row]]) -> str:
    """List the groups and their rows."""
    lines = []
    for group, members in rows.items():
        lines += [group, *(f"  {row.name:30} {row.title} ({row.unit})" for row in members)]
    return "\n".join(lines)


def _cell_record(cell: Cell) -> dict[str, Any]:
    record = dataclasses.asdict(cell)
    del record["row"]
    samples = record.pop("samples")
    record.update(median=cell.median, count=len(samples))
    if samples:
        record.update(min=min(samples), max=max(samples))
    if len(samples) > 1:
        record["q1"], _, record["q3"] = statistics.quantiles(samples, method="inclusive")
    return record


@dataclasses.dataclass
class Results:
    """Everything measured so far."""

    machine: dict[str, Any]
    rows: dict[str, list[Row]]
    full: bool = False
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    cells: list[Cell] = dataclasses.field(default_factory=list)
    seconds: float = 0

    def add(self, versions: dict[str, str], cells: list[Cell], seconds: float) -> None:
        """Take in libraries' versions and cells, `seconds` into the run.

        A figure that is taken again gives way to the new cell. An error never does.
        """
        self.versions.update({name: version for name, version in versions.items() if version})
        again = {(cell.row, cell.name) for cell in cells}
        self.cells = [c for c in self.cells if c.error or (c.row, c.name) not in again] + cells
        self.seconds = seconds

    def failed(self) -> bool:
        """Whether any bytes were wrong or cudamem failed. A missed target is no failure."""
        return any(
            c.wrong_bytes or (c.error and c.library.startswith("cudamem")) for c in self.cells
        )

    def document(self) -> Document:
        """Return the results in the form that is saved."""
        return {
            "format_version": FORMAT_VERSION,
            "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "seconds": round(self.seconds, 1),
            "full": self.full,
            "machine": self.machine,
            "libraries": self.versions,
            "rows": [
                {
                    "group": group,
                    "name": row.name,
                    "title": row.title,
                    "unit": row.unit,
                    "cells": [_cell_record(cell) for cell in self._cells(row)],
                    "verdicts": [dataclasses.asdict(v) for v in judge(row, self.cells)],
                }
                for group, rows in self.rows.items()
                for row in rows
            ],
        }

    def smoke_summary(self) -> str:
        """Return which rows ran, with no figures."""
        lines = []
        for rows in self.rows.values():
            for row in rows:
                cells = self._cells(row)
                state = "FAILED" if any(c.error for c in cells) else "ok" if cells else "not run"
                libraries = ", ".join(dict.fromkeys(cell.library for cell in cells))
                lines.append(f"{row.name:30} {state:7} {libraries}")
        return "\n".join(lines + table.errors(self.document()))

    def _cells(self, row: Row) -> list[Cell]:
        return [cell for cell in self.cells if cell.row == row.name]
