"""Branches and loops. Interpreted, they are Python's; traced, they become regions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import repeat
from typing import NoReturn

from onnxkiln import dims
from onnxkiln.base import limits
from onnxkiln.base.dtypes import BOOL
from onnxkiln.base.items import Item, leaves, mapped, shaped_like
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.errors import OperandError, UnsupportedError
from onnxkiln.ir.control import Check, Guard, If, Loop
from onnxkiln.ir.graph import Fact, Node, Region, Value
from onnxkiln.tensor import symbolic, trace
from onnxkiln.tensor.appending import MOST_UNROLLED, BranchedSequence, LoopResults, Step, trace_appending
from onnxkiln.tensor.core import Tensor, carried, constant, scalar
from onnxkiln.tensor.counting import counted_trips
from onnxkiln.tensor.packed import PackedSequence, unrolling_as_needed
from onnxkiln.tensor.shaping import full, reshape, stack
from onnxkiln.tensor.trace import NeedsValue, Trace, require

_ITERATIONS: ContextVar[Shape] = ContextVar("iterations", default=())


def iterations() -> Shape:
    """The counters of the enclosing loops, outermost first."""
    return _ITERATIONS.get()


@contextmanager
def iteration(counter: Size) -> Iterator[None]:
    token = _ITERATIONS.set((*iterations(), counter))
    try:
        yield
    finally:
        _ITERATIONS.reset(token)


def _truth(condition: Tensor) -> Tensor:
    require(dims.eq(condition.size, 1), "a condition must have one element, not shape {}", condition.shape)
    return reshape(scalar(condition, BOOL), [])


def cond(
    condition: Tensor, then: Callable[[], Sequence[Item]], otherwise: Callable[[], Sequence[Item]]
) -> list[Item]:
    """The results of one of the two functions. Only that one runs."""
    condition, tracer = _truth(condition), trace.current()
    if tracer is None or condition.known is not None:
        return list(then() if condition else otherwise())
    branches = [_branch(tracer, function) for function in (then, otherwise)]
    working = [region for region, items in branches if items is not None]
    outcomes = [items for _, items in branches if items is not None]
    sequences = {
        position: BranchedSequence.of(tracer, working, options)
        for position, options in enumerate(zip(*outcomes))
        if any(isinstance(item, PackedSequence) for item in options)
    }
    for side, (region, items) in enumerate(zip(working, outcomes)):
        for position, sequence in sequences.items():
            items[position] = sequence.sides[side]
        with tracer.region(region):
            items[:] = mapped(_as_carried, items)
        region.results = [x.held for x in leaves(items)]
    if not outcomes or any(_form(items) != _form(outcomes[0]) for items in outcomes):
        raise NeedsValue(condition.value)  # the branches differ in rank or in kind
    for region, _ in branches:
        if region not in working:
            region.results = [full([0] * x.rank, 0, x.held.dtype).held for x in leaves(outcomes[0])]
    inner = {symbol for region, _ in branches for node in region.walk() for symbol in node.prim.defines}
    decider = symbolic.elements_of(condition.value)
    fresh: list[Symbol] = []

    def joined(*sizes: Size) -> Size:
        if inner.isdisjoint(dims.symbols_of(*sizes)):
            if len(set(sizes)) == 1:
                return sizes[0]
            if decider is not None:
                return dims.select(decider.item(), *sizes)
        fresh.append(tracer.fresh())
        return fresh[-1].dim

    facts = [
        (options[0].held.dtype, tuple(map(joined, *(x.shape for x in options))))
        for options in zip(*map(leaves, outcomes))
    ]
    node = tracer.record(If(tuple(fresh)), [condition.value], facts, [region for region, _ in branches])
    results = shaped_like(outcomes[0], _typed_like(node.outputs, leaves(outcomes[0])))
    return [sequences[i].result(item) if i in sequences else item for i, item in enumerate(results)]


def _as_carried(x: Tensor) -> Tensor:
    """A value enters and leaves a region as it passes between nodes, so that nothing rounds it there."""
    return Tensor(carried(x), x.dtype)


def _typed_like(values: Sequence[Value], models: Sequence[Tensor]) -> Iterator[Tensor]:
    return (Tensor(value, model.dtype) for value, model in zip(values, models))


def _branch(tracer: Trace, function: Callable[[], Sequence[Item]]) -> tuple[Region, list[Item] | None]:
    """Trace a branch. One that cannot work is an error only if it is taken."""
    with tracer.region() as region:
        try:
            return region, list(function())
        except OperandError as error:
            # An assumption may be to blame, so only a trace without any may report the error.
            prim = Guard(0) if tracer.optimistic else Check(0, error.args[0], ())
            failure = Node(prim, (), (), error.node or tracer.origin)
    return Region(nodes=[failure]), None


def _form(item: Item) -> object:
    """What compiled code cannot let vary: the nesting, the types and the ranks."""
    return mapped(lambda x: (x.dtype, x.rank), item)


def loop(
    limit: Size | None,
    condition: Tensor | None,
    states: Sequence[Item],
    step: Step,
    blanks: Sequence[Tensor] | None = None,
) -> tuple[list[Item], list[Tensor]]:
    """Call `step(counter, states)` while the condition holds, at most `limit` times.

    `step` returns the next condition (None to go on), the next states, and tensors to stack along
    a new first axis. The result is the last states and the stacks. A step that cannot work is no
    error where it is never made, if there are `blanks` to stand for the stacks.
    """
    limit = None if limit is None else dims.maximum(limit, 0)
    condition = constant(True) if condition is None else _truth(condition)
    tracer = trace.current()
    if tracer is not None and limit != 0:
        try:
            record = partial(_traced_loop, tracer, limit, condition)
            result = trace_appending(tracer, list(states), step, record)
        except OperandError as error:
            if blanks is None:
                raise
            starts = condition if limit is None else condition & scalar(dims.gt(limit, 0), BOOL)
            cond(starts, partial(_raise, error), list)
            return list(states), list(blanks)
        if result is not None:
            return result
    return _unrolled_loop(limit, condition, list(states), step, blanks)


def _raise(error: Exception) -> NoReturn:
    raise error


def _unrolled_loop(
    limit: Size | None, condition: Tensor, states: list[Item], step: Step, blanks: Sequence[Tensor] | None
) -> tuple[list[Item], list[Tensor]]:
    rows: list[Sequence[Tensor]] = []
    count = None if limit is None else int(limit)
    while len(rows) != count and condition:
        if trace.current() is not None and len(rows) == MOST_UNROLLED:
            raise UnsupportedError(
                f"its state changes in rank or in sequence length over more than {MOST_UNROLLED} iterations"
            )
        with iteration(len(rows)):
            going, following, row = step(len(rows), states)
        condition, states = condition if going is None else _truth(going), list(following)
        rows.append(row)
        if trace.current() is None:
            limits.check_memory(len(rows) * sum(int(x.held.nbytes) for x in row))
    if rows:
        return states, [stack(column, 0) for column in zip(*rows)]
    try:
        return states, _empty_stacks(states, step)
    except (OperandError, UnsupportedError, NeedsValue, dims.Undecidable):
        if blanks is None:
            raise
        return states, list(blanks)


def _empty_stacks(states: list[Item], step: Step) -> list[Tensor]:
    """With no iteration to look at, tracing one tells the shapes of the rows."""

    def traced_row(tracer: Trace) -> Sequence[Tensor]:
        params = mapped(lambda x: Tensor(Value(x.dtype, x.shape)) if isinstance(x, Tensor) else x, states)
        with tracer.region():
            return step(tracer.fresh().dim, params)[2]

    if (current := trace.current()) is not None:
        row = traced_row(current)
    else:
        row = unrolling_as_needed(lambda unrolled: traced_row(Trace(unrolled=unrolled)))
    return [full([0, *(0 if _is_opaque(n) else n for n in x.shape)], 0, x.dtype) for x in row]


def _is_opaque(size: Size) -> bool:
    return any(symbol.opaque for symbol in dims.symbols_of(size))


def _traced_loop(
    tracer: Trace, limit: Size | None, condition: Tensor, states: list[Item], step: Step, joined: int
) -> LoopResults | None:
    """None if the states change their form, or if the body cannot be traced for a symbolic counter.

    The last `joined` of a step's tensors are joined along their first axis, and not stacked.
    """
    first = [_as_carried(x) for x in leaves(states)]
    shapes = [list(x.shape) for x in first]
    counter, trips = tracer.fresh(high=None if limit is None else limit - 1), tracer.fresh(high=limit)
    fresh: list[Symbol] = []
    while True:  # widen the states' shapes until they hold for every iteration
        with tracer.region() as body, iteration(counter.dim):
            body.params = [Value(x.held.dtype, tuple(shape)) for x, shape in zip(first, shapes)]
            params = shaped_like(states, _typed_like(body.params, first))
            try:
                going, following, row = step(counter.dim, params)
            except dims.Undecidable as error:
                if counter in dims.symbols_of(error.size):
                    return None
                raise
            except NeedsValue as error:
                if _depends_on(error.value, counter):
                    return None
                raise
            if _form(list(following)) != _form(states):
                return None
            going = constant(True) if going is None else _truth(going)
            body.results = [carried(x) for x in (going, *leaves(list(following)), *row)]
        varying = {symbol.dim for symbol in fresh}
        changed = [
            (shape, axis)
            for shape, result in zip(shapes, body.results[1:])
            for axis, size in enumerate(result.shape)
            if size != shape[axis] and shape[axis] not in varying
        ]
        if not changed:
            break
        for shape, axis in changed:
            fresh.append(tracer.fresh())
            shape[axis] = fresh[-1].dim

    # Only now: joining or slicing may leave a state as it is at the first shapes, and not at later ones.
    moving = [i for i, x in enumerate(params) if not isinstance(x, Tensor) or x.held is not following[i].held]
    if len(moving) < len(states):
        return _traced_without_constants(tracer, limit, condition, states, step, joined, moving)

    inner = {counter, trips, *fresh, *(symbol for node in body.walk() for symbol in node.prim.defines)}

    def outer(size: Size) -> Size:
        if inner.isdisjoint(dims.symbols_of(size)):
            return size
        fresh.append(tracer.fresh())
        return fresh[-1].dim

    count = counted_trips(condition.held, [x.held for x in first], body, inner)
    if count is None:
        never_stops = all(x.known is not None and x.known for x in (condition, going))
        count = limit if limit is not None and never_stops else trips.dim
    elif limit is not None:
        count = dims.minimum(count, limit)
    rows, plain = body.results[1 + len(first) :], len(row) - joined
    ragged = tuple(i for i in range(plain, len(rows)) if inner & dims.symbols_of(rows[i].shape[0]))
    facts: list[Fact] = [(param.dtype, param.shape) for param in body.params]
    facts += [
        (x.dtype, tuple(map(outer, x.shape)) if i in ragged else (count, *map(outer, x.shape)))
        for i, x in enumerate(rows)
    ]
    inputs = [x.held for x in (condition, *first)]
    node = tracer.record(Loop(tuple(fresh), counter, limit, trips, ragged), inputs, facts, [body])
    results, split = list(_typed_like(node.outputs, [*first, *row])), len(first) + plain
    outputs = map(_sharpened, results[:split], _settled_shapes(body, first, count, inner), repeat(inner))
    joins = [
        x if i in ragged else reshape(x, [count * x.shape[1], *x.shape[2:]])
        for i, x in enumerate(results[split:], plain)
    ]
    return shaped_like(states, outputs), [*outputs, *joins]


def _traced_without_constants(
    tracer: Trace,
    limit: Size | None,
    condition: Tensor,
    states: list[Item],
    step: Step,
    joined: int,
    moving: list[int],
) -> LoopResults | None:
    """A state that the body hands on unchanged is read from outside, and not copied in each iteration."""

    def among_all(some: Sequence[Item]) -> list[Item]:
        changed = dict(zip(moving, some))
        return [changed.get(i, item) for i, item in enumerate(states)]

    def reduced(counter: Size, some: list[Item]) -> tuple[Tensor | None, Sequence[Item], Sequence[Tensor]]:
        going, following, row = step(counter, among_all(some))
        return going, [following[i] for i in moving], row

    result = _traced_loop(tracer, limit, condition, [states[i] for i in moving], reduced, joined)
    return result and (among_all(result[0]), result[1])


def _settled_shapes(
    body: Region, first: Sequence[Tensor], count: Size, inner: set[Symbol]
) -> list[Sequence[Size]]:
    """A loop's result shapes, in terms of its first iteration where that decides them.

    Every row has the shape of the first. A state that broadcasts grows once, and then stays as it is.
    """

    def results(shapes: Sequence[Shape]) -> list[Shape]:
        given = {
            symbol: size
            for param, start, shape in zip(body.params, first, shapes)
            for length, initial, size in zip(param.shape, start.shape, shape)
            if length != initial
            for symbol in dims.symbols_of(length)
        }
        return [tuple(dims.substitute(size, given) for size in x.shape) for x in body.results[1:]]

    once, n = results([x.shape for x in first]), len(first)
    rows = [(count, *shape) for shape in once[n:]]
    if any(inner & dims.symbols_of(*shape) for shape in once[:n]) or results(once)[:n] != once[:n]:
        return [*(param.shape for param in body.params), *rows]
    ran = dims.gt(count, 0)
    return [
        *([dims.select(ran, *pair) for pair in zip(shape, x.shape)] for shape, x in zip(once, first)),
        *rows,
    ]


def _sharpened(x: Tensor, shape: Sequence[Size], inner: set[Symbol]) -> Tensor:
    """`x` with those lengths of an equal shape that mean something outside the loop."""
    lengths = [new if inner.isdisjoint(dims.symbols_of(new)) else old for new, old in zip(shape, x.shape)]
    return reshape(x, lengths)


def _depends_on(value: Value, symbol: Symbol) -> bool:
    pending, seen = [value], set()
    while pending:
        node = pending.pop().node
        if node is not None and node not in seen:
            if symbol in node.prim.symbols:
                return True
            seen.add(node)
            pending += node.inputs
    return False
