"""Operators on text. They run in Python, and declare their shapes so that tracing goes on past them."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import BOOL, INT64, STRING, Array
from onnxkiln.ops import re2
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor

_WHITESPACE = " \t\n\r\f\v"
_GAP = re.compile(f"[{_WHITESPACE}]+")


@op("StringConcat", since=20)
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    return tn.on_host(np.add, [x, y], (STRING, tn.broadcast_shapes(x.shape, y.shape)))[0]


@op("RegexFullMatch", since=20)
def regex_full_match(x: Tensor, *, pattern: str = "") -> Tensor:
    expression = re2.compiled(pattern)
    matches = np.frompyfunc(lambda text: expression.fullmatch(text) is not None, 1, 1)
    return tn.on_host(matches, [x], (BOOL, x.shape))[0]


@op("StringSplit", since=20)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    def split(texts: Array) -> tuple[Array, Array]:
        rows = [_parts(text, delimiter, maxsplit) for text in texts.flat]
        width = max(map(len, rows), default=0)
        table = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
        return table.reshape(*texts.shape, width), np.reshape(list(map(len, rows)), texts.shape)

    return tuple(tn.on_host(split, [x], (STRING, [*x.shape, None]), (INT64, x.shape)))


def _parts(text: str, delimiter: str, maxsplit: int) -> list[str]:
    text = text if delimiter else text.strip(_WHITESPACE)
    if not text:
        return []
    if delimiter or maxsplit == 0:
        return text.split(delimiter or " ", maxsplit)
    return _GAP.split(text, maxsplit=max(maxsplit, 0))


@op("StringNormalizer", since=10)
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "en_US",
    stopwords: Sequence[str] = (),
) -> Tensor:
    choice("case_change_action", case_change_action, "NONE", "LOWER", "UPPER")
    fits = x.rank == 1 or (x.rank == 2 and dims.eq(x.shape[0], 1))
    tn.require(fits, "expected shape [C] or [1, C], found {}", x.shape)
    cases = _cases(locale)
    key = cases["NONE" if is_case_sensitive else "LOWER"]
    stops = set(map(key, stopwords))

    def normalize(texts: Array) -> Array:
        kept = [cases[case_change_action](text) for text in texts.flat if key(text) not in stops]
        return np.array(kept or [""], STRING, ndmin=texts.ndim)

    length = None if stops else dims.maximum(x.shape[-1], 1)
    return tn.on_host(normalize, [x], (STRING, [*[1] * (x.rank - 1), length]))[0]


def _cases(locale: str) -> dict[str, Callable[[str], str]]:
    """Case changes as a C locale makes them, one character for one. Only Turkic locales stand apart."""
    turkic = re.match("(tr|az)(?![a-z])", locale.lower()) is not None
    lowers = {"I": "\N{LATIN SMALL LETTER DOTLESS I}"} if turkic else {}
    uppers = {"i": "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"} if turkic else {}
    return {
        "NONE": str,
        "LOWER": lambda text: "".join(lowers.get(c) or c.lower()[0] for c in text),
        "UPPER": lambda text: "".join(uppers.get(c) or (c if c.upper()[1:] else c.upper()) for c in text),
    }
