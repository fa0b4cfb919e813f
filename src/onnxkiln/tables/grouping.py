"""Points in a file with semicolons. Where people save such files, 1.234 is often over a thousand."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from onnxkiln.errors import InputError

_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"


class GroupingCheck:
    """Sees every row of a file, and refuses it if all the points in its numbers may be digit grouping."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path, self._columns, self._rows = path, columns, 0
        self._doubt: str | None = None

    def add(self, batch: Any) -> None:
        for name in self._columns:
            cells = batch.column(name)
            grouped = pc.match_substring_regex(cells, _THOUSANDS)
            if pc.any(pc.and_not(pc.match_substring(cells, "."), grouped)).as_py():
                self._columns, self._doubt = (), None  # the point is the decimal mark
                return
            if self._doubt is None and (row := pc.index(grouped, True).as_py()) >= 0:
                self._doubt = (
                    f"row {self._rows + row + 1} of the column {name!r} holds {cells[row].as_py()!r}"
                )
        self._rows += len(batch)

    def finish(self) -> None:
        if self._doubt:
            raise InputError(
                f"{self._doubt}, and nothing in {self._path} shows that the point is the decimal mark. "
                "Give --decimal '.' if it is, or remove digit grouping"
            )
