"""From the arguments of `session.stream`, or of an export, to a model with carried values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from onnxkiln.errors import InputError
from onnxkiln.streams.carries import StreamPlan

if TYPE_CHECKING:
    from onnxkiln.base.dtypes import Array, Port
    from onnxkiln.frontend.graph import Graph


class Request(NamedTuple):
    """It names a stream's plan and its program in the cache."""

    carried: tuple[tuple[str, str], ...]
    along: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, carried: Any, along: Any) -> Self:
        """With neither, the usual names are paired."""
        arguments = (("carried", carried, str, "output names"), ("along", along, int, "axes"))
        for argument, given, kind, what in arguments:
            is_mapping = isinstance(given, Mapping) and all(isinstance(name, str) for name in given)
            if given is not None and not (is_mapping and all(type(x) is kind for x in given.values())):
                raise InputError(f"`{argument}` must map input names to {what}, but it is {given!r}")
        if not carried and not along and (carried, along) != (None, None):
            raise InputError(
                "nothing is carried; name some inputs in `carried` or `along`, or pass neither to pair the "
                "usual names"
            )
        return cls(tuple((carried or {}).items()), tuple((along or {}).items()))


class _Carrying(NamedTuple):
    graph: Graph
    carried: dict[str, str]
    firsts: dict[str, Array]
    position: str | None


@dataclass(frozen=True)
class Streaming:
    """The model is read and traced only if its plan or its graph is asked for."""

    model: Callable[[], Graph]
    request: Request
    in_place: bool
    """Whether values that grow or slide get stores."""
    mirrors: bool = False
    """Whether values whose rows are replaced get mirrors."""
    block: int | None = None
    """The length that all blocks have, if that is fixed."""

    def plan(self) -> StreamPlan:
        from onnxkiln.streams.planning import plan_stream

        graph, carried, firsts, _ = self._carrying
        outputs = tuple(dict.fromkeys(port.name for port in self.model().outputs))
        return plan_stream(
            graph, carried, firsts=firsts, outputs=outputs, in_place=self.in_place, mirrors=self.mirrors
        )

    def graph(self, plan: StreamPlan, shown: Sequence[str] | None = None) -> Graph:
        from onnxkiln.streams.in_place import stream_graph

        return stream_graph(self._carrying.graph, plan, shown or plan.plain)

    @property
    def outputs(self) -> tuple[Port, ...]:
        """As declared for one call."""
        return self._carrying.graph.outputs

    @property
    def position(self) -> str | None:
        """The carried input that counts the steps so far, if there is one."""
        return self._carrying.position

    @cached_property
    def _carrying(self) -> _Carrying:
        from onnxkiln.streams.pairing import usual_pairs

        model, carried = self.model(), dict(self.request.carried)
        if not carried and not self.request.along:
            carried = usual_pairs((*model.inputs, *model.overridable), model.outputs)
        firsts = {
            x.name: np.asarray(model.initializers[x.name]) for x in model.overridable if x.name in carried
        }
        graph = model.fed(carried)
        if not (along := dict(self.request.along)):
            return _Carrying(graph, carried, firsts, None)
        from onnxkiln.streams.along import blockwise
        from onnxkiln.streams.along.inputs import checked_axes, with_block

        blocks = blockwise(graph, along)
        graph = blocks.graph
        if self.block is not None:
            graph = with_block(graph, checked_axes(graph, along), self.block)
        return _Carrying(graph, carried | blocks.carried, firsts | blocks.initial, blocks.position)
