"""The templates, and the pieces of C that fill them."""

import hashlib
from collections.abc import Iterable
from importlib import resources
from string import Template


def template(file: str) -> str:
    return resources.files("onnxkiln.exporting").joinpath("templates", file).read_text(encoding="utf-8")


def filled(file: str, **fields: object) -> str:
    return Template(template(file)).substitute(fields)


def mark_of(text: str, data: bytes = b"") -> str:
    """A digest that the preprocessor can compare."""
    return f"0x{hashlib.sha256(text.encode() + data).hexdigest()[:15]}"


def rows_of(rows: Iterable[Iterable[object]]) -> str:
    return "\n".join(f"  {braced(row)}," for row in rows)


def braced(items: Iterable[object]) -> str:
    return "{" + (", ".join(map(str, items)) or "0") + "}"
