"""What a wheel knows about its model. Its module `_contents` spells one out."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from onnxkiln.base.dtypes import Array, DType, Port
from onnxkiln.exporting.wheel.runtime.weights import Layout

if TYPE_CHECKING:
    from onnxkiln.streams.carries import StreamPlan

RUN, STREAM = "run", "stream"
NATIVE_FOLDER = "_native"
BRIDGE = "bridge"
WEIGHTS_FILE = "weights.bin"


class Argument(NamedTuple):
    """An input or output as the C has it. See `ExportedPort`."""

    name: str
    dtype: DType
    rank: int
    is_text: bool
    labels: tuple[int | str, ...] | None


class Export(NamedTuple):
    """One graph. It has a library `NAME.LEVEL` for each CPU level."""

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    strings: tuple[str, ...]
    weights: dict[str, Layout]
    """By level."""


class Streamed(NamedTuple):
    """The arguments that give this stream in a session, and its plan."""

    carried: dict[str, str]
    along: dict[str, int]
    initial: dict[str, Array]
    plan: StreamPlan


class Signature(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    is_seeded: bool
    stream: Streamed | None


class Contents(NamedTuple):
    signature: Signature
    levels: tuple[str, ...]
    """The fastest first."""
    library_suffix: str
    exports: dict[str, Export]
    """`RUN`, and `STREAM` if there is one."""
