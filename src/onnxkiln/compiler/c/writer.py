"""The one place where C's indentation, names, comments and literals are made."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import resources

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import DType


class Writer:
    def __init__(self, depth: int = 0) -> None:
        self._lines: list[str] = []
        self._depth = depth
        self._serial = itertools.count()

    def line(self, text: str = "") -> None:
        self._lines.append("  " * self._depth + text if text else "")

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def loop(self, name: str, start: object, stop: object) -> AbstractContextManager[None]:
        return self.braces(f"for (int64_t {name} = {start}; {name} < {stop}; {name}++)")

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serial)}"

    def define(self, kind: str, value: str, prefix: str = "t") -> str:
        name = self.name(prefix)
        self.line(f"const {kind} {name} = {value};")
        return name

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)


def runtime_file(name: str) -> str:
    """Its text, with the runtime files that it includes pasted in."""
    text = resources.files("onnxkiln.compiler.c").joinpath("runtime", name).read_text()
    return re.sub(r'^#include "(.+)"\n', lambda found: runtime_file(found[1]), text, flags=re.MULTILINE)


def c_type(dtype: DType) -> str:
    """Booleans and the narrow types are held as unsigned integers of their width."""
    if dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        return "float" if dtype == dtypes.FLOAT32 else "double"
    return f"{'' if dtype.kind == 'i' else 'u'}int{8 * dtype.itemsize}_t"


def integer(value: int) -> str:
    value = max(-(2**63), min(value, 2**63 - 1))
    return "INT64_MIN" if value == -(2**63) else str(value)


def literal(bits: bytes, dtype: DType) -> str:
    if dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        value = np.frombuffer(bits, f"{'i' if dtype.kind == 'i' else 'u'}{dtype.itemsize}").item()
        return integer(value) if dtype.kind == "i" else f"{value}u"
    number = np.frombuffer(bits, dtype)[0]
    if math.isfinite(number):
        digits = str(number)  # the fewest that read back exactly
        return f"{digits}f" if dtype == dtypes.FLOAT32 else digits
    return ("-" if np.signbit(number) else "") + ("NAN" if math.isnan(number) else "INFINITY")


def comment(text: str) -> str:
    """Whatever could end the comment, or start another, is left out."""
    return "/* " + re.sub(r"[^ -~]|[*?\\]", "_", text) + " */"


def string(text: str) -> str:
    plain = re.compile(r"[ !#-&(->@-\[\]-~']")
    return '"' + "".join(chr(b) if plain.match(chr(b)) else f"\\{b:03o}" for b in text.encode()) + '"'


def identifier(text: str) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")
