"""Operators on text. They run in Python, and declare their shapes so that tracing goes on past them."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import BOOL, INT64, STRING, Array
from onnxkiln.ops import re2
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor

_WHITESPACE = " \t\n\r\f\v"
_OTHER_SPACES = "\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_GAP = re.compile(f"[{_WHITESPACE}]+")


@op("StringConcat", since=20)
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    return tn.on_host(np.add, [x, y], (STRING, tn.broadcast_shapes(x.shape, y.shape)))[0]


@op("RegexFullMatch", since=20)
def regex_full_match(x: Tensor, *, pattern: str = "") -> Tensor:
    expression = re2.compiled(pattern)

    def matches(texts: Array) -> Array:
        found = map(bool, map(expression.fullmatch, texts.ravel().tolist()))
        return np.fromiter(found, BOOL, texts.size).reshape(texts.shape)

    return tn.on_host(matches, [x], (BOOL, x.shape))[0]


@op("StringSplit", since=20)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    def split(texts: Array) -> tuple[Array, Array]:
        split_one, parts, counts = _splitter(texts, delimiter, maxsplit), [], []
        for row in map(split_one, texts.ravel().tolist()):  # kept rows would wake the garbage collector
            parts += row
            counts.append(len(row))
        lengths = np.array(counts, INT64).reshape(texts.shape)
        table = np.empty((*texts.shape, lengths.max(initial=0)), STRING)
        table.fill("")
        table[np.arange(table.shape[-1]) < lengths[..., None]] = np.fromiter(parts, STRING, len(parts))
        return table, lengths

    return tuple(tn.on_host(split, [x], (STRING, [*x.shape, None]), (INT64, x.shape)))


def _splitter(texts: Array, delimiter: str, maxsplit: int) -> Callable[[str], list[str]]:
    """Python's own `split` serves, unless the texts have something that only it takes for whitespace."""
    if not delimiter and maxsplit < 0:
        whole = "".join(texts.ravel().tolist())
        if not any(space in whole for space in _OTHER_SPACES):
            return str.split
    return lambda text: _parts(text, delimiter, maxsplit)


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
    stops = set(key(list(stopwords)))

    def normalize(texts: Array) -> Array:
        kept = texts.ravel().tolist()
        if stops:
            kept = [text for text, word in zip(kept, key(kept)) if word not in stops]
        changed = np.fromiter(cases[case_change_action](kept or [""]), STRING)
        return changed.reshape(*texts.shape[:-1], -1)

    length = None if stops else dims.maximum(x.shape[-1], 1)
    return tn.on_host(normalize, [x], (STRING, [*[1] * (x.rank - 1), length]))[0]


def _cases(locale: str) -> dict[str, Callable[[list[str]], Iterable[str]]]:
    """Case changes as a C locale makes them, one character for one. Only Turkic locales stand apart."""
    turkic = re.match("(tr|az)(?![a-z])", locale.lower()) is not None
    lowers = {"I": "\N{LATIN SMALL LETTER DOTLESS I}"} if turkic else {}
    uppers = {"i": "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"} if turkic else {}

    def changed(texts: list[str], whole: Callable[[str], str], each: Callable[[str], str]) -> Iterable[str]:
        joined = "".join(texts)
        if joined.isascii() and not turkic:
            return map(whole, texts)
        table = {ord(c): each(c) for c in set(joined)}
        return (text.translate(table) for text in texts)

    return {
        "NONE": iter,
        "LOWER": lambda texts: changed(texts, str.lower, lambda c: lowers.get(c) or c.lower()[0]),
        "UPPER": lambda texts: changed(
            texts, str.upper, lambda c: uppers.get(c) or (c if c.upper()[1:] else c.upper())
        ),
    }
