"""A CSV file with no header, whose first row would be taken for one and lost."""

import re
from pathlib import Path

from onnxkiln.base.dtypes import STRING
from onnxkiln.errors import InputError
from onnxkiln.tables.header import Header, brief
from onnxkiln.tables.job import Plan
from onnxkiln.tables.mapping import is_by_name
from onnxkiln.tables.spellings import MISSING, NUMBER

_WORDS = frozenset(word.lower() for word in (*MISSING, "true", "false", "inf", "infinity"))
_FEWEST_COUNTED = 5
"""A shorter run of 0, 1, 2 may well be data."""


def require_header(path: Path, header: Header, plan: Plan) -> None:
    """A column that is found by its name proves the header. Otherwise the names must not look like cells."""
    if plan.job.keep or plan.job.columns or is_by_name(plan.job.predictor, header) or _is_numbered(header):
        return
    listed = plan.categories()
    values, doubtful = [], []
    for feed in plan.inputs:
        for position, name in enumerate(feed.columns):
            categories = listed.get((feed.name, position))
            is_free_text = feed.dtype == STRING and categories is None
            if re.match(NUMBER, name) or (categories and name.strip() in categories.names):
                values.append(name)
            elif _may_be_cell(name.strip(), is_free_text):
                doubtful.append(name)
    if values or len(doubtful) == len(plan.features):
        raise InputError(
            f"the first line of {path} holds the values {brief(values + doubtful)}; expected a header. "
            "Add one, or name the columns with --column if that is it"
        )


def _may_be_cell(name: str, is_free_text: bool) -> bool:
    """One such name proves nothing, since NA may be sodium, but a whole line of them is no header."""
    if name.lstrip("+-").lower() in _WORDS or not any(map(str.isalpha, name)):
        return True
    return is_free_text and not re.fullmatch(r"[\w.-]+", name)


def _is_numbered(header: Header) -> bool:
    """pandas numbers the columns that have no names, after a nameless one for its index."""
    has_index = not header.names[0]
    names = list(header.names[has_index:])
    return (has_index or len(names) >= _FEWEST_COUNTED) and names == [str(n) for n in range(len(names))]
