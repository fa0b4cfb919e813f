"""What a comparison found."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from onnxkiln.base.writing import printable


@dataclass(frozen=True)
class Value:
    name: str
    node: str
    """As messages name it, followed by the bodies around it."""
    error: float
    """The largest gap, over the reference's largest magnitude. Any but that of floats is infinite."""
    detail: str
    is_output: bool = False


@dataclass(frozen=True)
class Comparison:
    """True if the outputs agree."""

    sides: tuple[str, str]
    """What was tested, and its reference."""
    tolerance: float
    agree: bool
    values: tuple[Value, ...] = field(repr=False)
    """In the order they are computed, and then the outputs. A value in a loop shows its worst iteration."""
    first_divergence: Value | None
    first_nan: Mapping[str, str]
    """For each side that has one, the first node that made a NaN from inputs that had none."""
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.agree

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: such an error is None."""
        return asdict(self, dict_factory=lambda pairs: {k: None if v == math.inf else v for k, v in pairs})

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        width = min(max((len(value.name) for value in self.values), default=0), 40)
        yield f"{'error':>8}    {'value':{max(width, 5)}}  from"
        for value in self.values:
            mark, kind = "!" if value.error > self.tolerance else " ", "output of " * value.is_output
            yield f"{value.error:8.2g} {mark}  {value.name:{max(width, 5)}}  {kind}{value.node}"
        yield ""
        yield from self.notes
        if (first := self.first_divergence) is not None:
            yield f"First divergence: '{first.name}' from {first.node}: {first.detail}."
        for side, node in self.first_nan.items():
            yield f"First NaN in {side}: {node}."
        for value in self.values:
            if value.is_output and value.error > self.tolerance:
                yield f"The output '{value.name}' differs: {value.detail}."
        verdict = "agree within" if self.agree else "differ by more than"
        yield f"The outputs of {self.sides[0]} and {self.sides[1]} {verdict} {self.tolerance:g}."
