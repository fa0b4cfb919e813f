"""Which output feeds which input, for a stream that is not told."""

import re
from collections.abc import Sequence

from onnxkiln.base.dtypes import Port
from onnxkiln.errors import InputError

_PAST = re.compile(r"past(_key_values?)?", re.IGNORECASE)
_PRESENT = ("present", "present_key_values", "present_key_value")
_NEXT = ("{}N", "{}n", "{}_n", "{}_out", "{}_next", "{}_new", "out_{}", "next_{}", "new_{}")
_FIRST = re.compile(r"^(?:in_)?(.+?)(?:_in|_?0)?$")
_ADVICE = (
    'say what is carried, as in stream({"input": "the output that feeds it next"}) or --carry INPUT=OUTPUT'
)


def usual_pairs(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
    """`past*` with `present*`; or else `state` with `stateN`, `h0` with `hn` and so on."""
    names = [port.name for port in outputs]
    pasts = [port for port in inputs if _PAST.match(port.name)]
    pairs = {}
    for port in pasts or inputs:
        found = [name for name in names if name in _partners(port.name)]
        if len(found) > 1 or (pasts and not found):
            what = f"could be fed by any of {found}" if found else "has no matching output"
            raise InputError(f"the input '{port.name}' {what}; {_ADVICE}")
        if found:
            pairs[port.name] = found[0]
    if not pairs:
        ports = f"the inputs {[port.name for port in inputs]} and the outputs {names}"
        raise InputError(f"no names pair up among {ports}; {_ADVICE}, or pass along=")
    return pairs


def _partners(name: str) -> set[str]:
    if past := _PAST.match(name):
        return {present + name[past.end() :] for present in _PRESENT}
    stem = _FIRST.sub(r"\1", name)
    is_state = stem != name or stem in ("h", "c") or any(word in name.lower() for word in ("state", "cache"))
    is_data = stem.lower() in ("x", "input", "audio", "data", "signal")
    return (
        {form.format(each) for form in _NEXT for each in (name, stem)} if is_state and not is_data else set()
    )
