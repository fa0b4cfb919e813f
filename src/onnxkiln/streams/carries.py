"""What a stream knows about its model. It is data that holds no graph, so the cache keeps it whole."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxkiln.base.dtypes import Array, Port

NO_ROOM = "the stream has no room for {} more steps"
_NO_ROOM = re.compile(NO_ROOM.format(r"(\d+)") + "$")


def steps_wanted(error: Exception) -> int | None:
    """If the run failed only because a store was too short."""
    found = _NO_ROOM.search(str(error))
    return int(found[1]) if found else None


class FedAxis(NamedTuple):
    """A length that the first call decides, such as the batch's."""

    name: str
    axis: int


@dataclass(frozen=True)
class Store:
    """A buffer with room to spare along one axis, so that the value in it can grow or slide in place.

    The program takes the buffer, and an empty array of shape [start, length, 0] that says which part is in
    use. It writes only after that part, and gives the next such array in place of the value.
    """

    axis: int
    """The value's axis that grows."""
    order: tuple[int, ...]
    """The value's axes as the buffer has them, outermost first."""
    capacity: str
    """The name of the buffer's length. Stores with one name are kept equally long."""

    @property
    def position(self) -> int:
        """The buffer's axis that has room to spare."""
        return self.order.index(self.axis)


@dataclass(frozen=True)
class Carry:
    port: Port
    """The input, with whatever lengths the model fixes."""
    output: str
    first_shape: tuple[int | FedAxis | None, ...] | None
    """For a first value of zeros. None stands for what is not known."""
    first: Array | None
    """The model's own first value. Its axes of length 1 repeat."""
    store: Store | None
    is_constant: bool
    """Whether the model hands it back unchanged."""
    mirrored_axes: int = 0
    """If the model only replaces some of its rows: how many leading axes number those.

    The value then has a mirror, which lags one call behind. The program takes the mirror and the rows that
    it lacks, brings it up to date, and replaces rows there. It gives those rows' numbers in place of the
    value, and the two change places.
    """

    @property
    def grows(self) -> bool:
        """Whether it has a store, and is not a history of a fixed length that slides through that."""
        return self.store is not None and not isinstance((self.port.shape or ())[self.store.axis], int)


@dataclass(frozen=True)
class StreamPlan:
    """The stream's program takes the fed inputs, each carried value or its window, the stores, and then
    each mirror with the rows that it lacks.

    It gives the `plain` outputs, and then the next value or window of each carry that is not constant.
    """

    fed: tuple[Port, ...]
    outputs: tuple[str, ...]
    """Those that a caller may ask for."""
    carries: tuple[Carry, ...]
    is_seeded: bool

    @property
    def plain(self) -> tuple[str, ...]:
        carried = {carry.output for carry in self.carries}
        return tuple(name for name in self.outputs if name not in carried)


def shape_at_first(carry: Carry, feeds: Mapping[str, Any]) -> tuple[int, ...]:
    """With no feeds, the lengths that they would decide are 1."""
    assert carry.first_shape is not None
    lengths = []
    for length in carry.first_shape:
        assert length is not None
        is_fed = isinstance(length, FedAxis) and length.name in feeds
        lengths.append(
            length if isinstance(length, int) else feeds[length.name].shape[length.axis] if is_fed else 1
        )
    return tuple(lengths)
