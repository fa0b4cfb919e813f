"""How packed sequences pass through branches and loops, whose regions take and give only tensors."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import INT64
from onnxkiln.base.items import Item
from onnxkiln.dims import Size, Symbol
from onnxkiln.errors import UnsupportedError
from onnxkiln.ir.graph import Region
from onnxkiln.tensor.core import Tensor, constant
from onnxkiln.tensor.packed import (
    NeedsList,
    Pack,
    PackedSequence,
    Prefix,
    as_packed,
    common_outline,
    outline_without,
)
from onnxkiln.tensor.trace import NeedsValue, Trace

Iteration: TypeAlias = tuple[Tensor | None, Sequence[Item], Sequence[Tensor]]
Step: TypeAlias = Callable[[Size, list[Item]], Iteration]
LoopResults: TypeAlias = tuple[list[Item], list[Tensor]]
LoopTracer: TypeAlias = Callable[[list[Item], Step, int], LoopResults | None]
"""Records a loop. That many of a step's last tensors are joined along their first axis, and not stacked."""

MOST_UNROLLED = 64
_ALWAYS_UNROLLED = 8


def trace_appending(tracer: Trace, states: list[Item], step: Step, record: LoopTracer) -> LoopResults | None:
    """Trace a loop in which no sequence that is only appended to is a state. None if it must be unrolled.

    What each iteration appends is an output of the loop, so that no element is copied again and again.
    """
    sequences = {i for i, item in enumerate(states) if isinstance(item, list | PackedSequence)}
    growing = set() if tracer.origin in tracer.unrolled else sequences
    while growing:
        attempt = _Appending(tracer.origin, states, step, growing)
        try:
            with tracer.region() as region:
                results = attempt.trace(record, region)
        except NeedsList as error:
            if error.sequence.prefix not in attempt.prefixes:
                raise
            growing = growing - {attempt.prefixes[error.sequence.prefix]}
            continue
        except (NeedsValue, dims.Undecidable, UnsupportedError):
            break  # a list's length is a constant, which may be all that the body lacks
        if results is None or attempt.is_better_unrolled:
            return None
        tracer.adopt(region)
        tracer.packing.add(tracer.origin)
        return results
    return _Appending(tracer.origin, states, step, set()).trace(record, Region())


class _Appending:
    """A growing sequence is carried as its length alone. Any other packed one must stay as it is."""

    def __init__(self, origin: str, states: list[Item], step: Step, growing: Set[int]) -> None:
        self._loops, self._states, self._step = frozenset([origin]), states, step
        self._growing = sorted(growing)
        self._appended: dict[int, PackedSequence] = {}
        self.prefixes: dict[Prefix | None, int] = {}
        """The state that each stands for."""
        self.is_better_unrolled = False

    def trace(self, record: LoopTracer, region: Region) -> LoopResults | None:
        """`region` is the one that the loop is recorded in."""
        first = [None if isinstance(item, PackedSequence) else item for item in self._states]
        for i in self._growing:
            item = self._states[i]
            first[i] = constant(len(item), INT64) if isinstance(item, list) else item.length()
        if (results := record(first, self._iterate, 2 * len(self._growing))) is None:
            return None
        carried, stacks = results
        last = [
            old if i in self._growing or isinstance(old, PackedSequence) else new
            for i, (old, new) in enumerate(zip(self._states, carried))
        ]
        inner, as_lists = _defined_in(region), []
        for i in reversed(self._growing):
            *stacks, data, table = stacks
            if (added := self._appended[i].pack) is not None:
                pack = Pack.of(data, table, outline_without(added.outline, inner))
                as_lists.append(isinstance(last[i], list) and _is_better_as_list(pack))
                last[i] = as_packed(last[i], self._appended[i].loops).extended([pack])
        self.is_better_unrolled = bool(as_lists) and all(as_lists)
        return last, stacks

    def _iterate(self, counter: Size, carried: list[Item]) -> Iteration:
        given = [old if isinstance(old, PackedSequence) else new for old, new in zip(self._states, carried)]
        for i in self._growing:
            prefix = Prefix(carried[i], _element_type(self._states[i]))
            given[i], self.prefixes[prefix] = PackedSequence(prefix, None, self._loops), i
        going, results, row = self._step(counter, given)
        following, additions = list(results), []
        for i, (before, after) in enumerate(zip(given, results)):
            if i in self._growing:
                if not isinstance(after, PackedSequence) or after.prefix is not before.prefix:
                    raise NeedsList(before)
                self._appended[i], following[i] = after, after.length()
                additions += _tensors_of(after.pack)
            elif isinstance(before, PackedSequence) or isinstance(after, PackedSequence):
                if after is not before:
                    raise NeedsList(after if isinstance(after, PackedSequence) else before)
                following[i] = None
        return going, following, [*row, *additions]


def _element_type(sequence: Item) -> np.dtype | None:
    if isinstance(sequence, PackedSequence):
        return sequence.dtype
    return sequence[0].dtype if sequence and isinstance(sequence[0], Tensor) else None


def _is_better_as_list(pack: Pack) -> bool:
    """Unrolling a fixed number of iterations keeps constants constant, and each element's shape known."""
    most = MOST_UNROLLED if None in pack.outline else _ALWAYS_UNROLLED
    return isinstance(pack.count, int) and pack.count <= most


def _tensors_of(pack: Pack | None, like: Pack | None = None) -> list[Tensor]:
    if pack is not None:
        return [pack.data, pack.table]
    dtype, rank = (INT64, 0) if like is None else like.form
    return [constant(np.empty(0, dtype)), constant(np.empty((0, rank + 1), INT64))]


def _defined_in(*regions: Region) -> set[Symbol]:
    return {symbol for region in regions for node in region.walk() for symbol in node.prim.defines}


@dataclass(frozen=True)
class BranchedSequence:
    """One result of a branch, which is a packed sequence on at least one side."""

    model: PackedSequence
    """The result, but for the tensors of its pack."""
    sides: list[list[Tensor]]
    """The tensors that each side gives. There are none if the model is the result as it stands."""

    @staticmethod
    def of(tracer: Trace, regions: Sequence[Region], items: Sequence[Item]) -> "BranchedSequence":
        packed = [item for item in items if isinstance(item, PackedSequence)]
        if len(items) > 1 and all(item is items[0] for item in items):
            return BranchedSequence(packed[0], [[] for _ in items])
        loops = frozenset().union(*(sequence.loops for sequence in packed))
        blamed = replace(next((each for each in packed if each.prefix), packed[0]), loops=loops)
        if not all(isinstance(item, list | PackedSequence) for item in items):
            raise NeedsList(blamed)
        sequences = []
        for region, item in zip(regions, items):
            with tracer.region(region):
                sequences.append(as_packed(item, loops))
        packs = [sequence.pack for sequence in sequences if sequence.pack]
        if len({sequence.prefix for sequence in sequences}) > 1 or len({pack.form for pack in packs}) > 1:
            raise NeedsList(blamed)
        if not packs:
            return BranchedSequence(blamed, [[] for _ in items])
        outline = outline_without(common_outline(*(pack.outline for pack in packs)), _defined_in(*regions))
        model = replace(blamed, pack=replace(packs[0], outline=outline))
        return BranchedSequence(model, [_tensors_of(sequence.pack, packs[0]) for sequence in sequences])

    def result(self, tensors: Sequence[Tensor]) -> PackedSequence:
        if not tensors or self.model.pack is None:
            return self.model
        data, table = tensors
        return replace(self.model, pack=Pack.of(data, table, self.model.pack.outline))
