"""Write expressions as C statements, on scalars or on vectors.

To vectorise a loop, its variable becomes `lanes * v + lane`. Index arithmetic then shows what each
subexpression is: free of `lane`, so one scalar; a run of memory, so one load; every second element
of a run, so two; or none of these, and so
computed lane by lane. Only that last kind is slow, and nothing is impossible.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from onnxkiln import dims
from onnxkiln.base.dtypes import BOOL, FLOAT32, DType, suffix
from onnxkiln.compiler.c import operations
from onnxkiln.compiler.c.function import Function
from onnxkiln.compiler.c.totals import Total
from onnxkiln.compiler.c.writer import c_type, literal
from onnxkiln.compiler.expr import (
    Apply,
    Const,
    Element,
    Expr,
    Position,
    Reduction,
    Store,
    Together,
    VectorLoop,
    is_high_latency,
    substitute,
)
from onnxkiln.compiler.indices import Local
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size, Symbol

_MOST_IN_A_CALL = 4
"""The vectors that one of the `_each` functions of `kiln_math.h` takes."""


@dataclass(frozen=True)
class Lanes:
    """The vector that the current statements work on."""

    dtype: DType
    lane: Local
    count: str | None
    """How many lanes are in use, if not all."""

    def function(self, name: str) -> str:
        return f"kiln_{name}_v{suffix(self.dtype)}"

    def c_type(self, dtype: DType) -> str:
        return (
            f"kiln_m{suffix(self.dtype)}"
            if dtype == BOOL
            else f"kiln_v{suffix(dtype) if dtype == self.dtype else 'i32'}"
        )

    def is_run(self, element: Element) -> bool:
        """Whether one load or store moves the lanes."""
        if not operations.fits_lanes(element.dtype, self.dtype):
            return False
        gathered = any(self.lane in arg.symbols for arg in element.args)
        return not gathered and self.lane not in dims.symbols_of(element.address - self.lane.dim)

    def is_alternate(self, element: Element) -> bool:
        """Whether the lanes read every second element of a run."""
        is_direct = not element.args and element.dtype == self.dtype == FLOAT32
        return is_direct and self.lane not in dims.symbols_of(element.address - 2 * self.lane.dim)


class Emitter:
    def __init__(self, function: Function, target: Target) -> None:
        self._function, self._out, self._target = function, function.out, target
        self._scalars: dict[Expr, str] = {}
        self._vectors: dict[Expr, str] = {}
        self._lanes: Lanes | None = None
        self._in_lane = False

    @contextmanager
    def scope(self, block: AbstractContextManager[None], variable: Local | None = None) -> Iterator[None]:
        """A block's variable hides any equal one around it, and so all that was computed from that."""
        outside = self._scalars, self._vectors
        self._scalars, self._vectors = (
            {expr: name for expr, name in known.items() if variable not in expr.symbols} for known in outside
        )
        with block:
            yield
        self._scalars, self._vectors = outside

    def hoist(self, expr: Expr, inner: Collection[Symbol]) -> None:
        """Compute now whatever does not depend on the inner loops."""
        seen: set[Expr] = set()

        def visit(part: Expr, loops: frozenset[Symbol]) -> None:
            if part in seen:
                return
            seen.add(part)
            is_steady = part.symbols.isdisjoint(loops) and not isinstance(part, Store | Together)
            if is_steady and not self._varies(part):
                self.scalar(part)
            elif is_steady and self._fits_a_vector(part):
                self.vector(part)
            else:
                for arg in (*part.target.args, part.args[1]) if isinstance(part, Store) else part.args:
                    visit(arg, loops.union(part.binds))

        visit(expr, frozenset(inner))

    def loops(self, loops: Sequence[Local], body: Expr, inside: Callable[[], object], spare: int = 0) -> None:
        """Open the loops, except for the last `spare` ones, which are left to `inside`."""
        if len(loops) == spare:
            inside()
            return
        self.hoist(body, loops)
        with self.scope(self._out.loop(loops[0].name, 0, self._function.size(loops[0].extent)), loops[0]):
            self.loops(loops[1:], body, inside, spare)

    def vector_loop(
        self,
        loop: Local,
        start: Size,
        stop: Size,
        body: Expr,
        vector: VectorLoop,
        each: Callable[[Sequence[Expr]], object],
    ) -> None:
        """`start` is a multiple of the number of lanes, and so is `stop` unless it is the loop's end."""
        dtype, interleave = vector.dtype, vector.interleave
        out, size, width = self._out, self._function.size, self._target.lanes(dtype)
        step, lane = Local(f"{loop.name}v", dims.ceil_div(loop.extent, width)), Local("lane", width)
        first, last = start // width, stop // width
        body = substitute(body, {loop: width * step.dim + lane.dim})
        self.hoist(body, (step, lane))
        self._lanes = Lanes(dtype, lane, None)
        if interleave > 1:
            more = f"{step} + {interleave} <= {size(last)}"
            with self.scope(
                out.braces(f"for (int64_t {step} = {size(first)}; {more}; {step} += {interleave})")
            ):
                each([substitute(body, {step: step.dim + offset}) for offset in range(interleave)])
            first = last - (last - first) % interleave
        if first != last:
            with self.scope(out.loop(step.name, size(first), size(last))):
                each([body])
        if loop.extent % width != 0:
            rest = stop % width
            with self.scope(out.braces("" if isinstance(rest, int) else f"if ({size(rest)} != 0)")):
                out.line(f"const int64_t {step} = {size(last)};")
                count = str(rest) if isinstance(rest, int) else out.define("int64_t", size(rest))
                self._lanes = Lanes(dtype, lane, count)
                each([body])
        self._lanes = None

    def scalar(self, expr: Expr) -> str:
        if expr not in self._scalars:
            if self._in_lane and (vector := self._vectors.get(expr)):
                return f"({vector}[lane] != 0)" if expr.dtype == BOOL else f"{vector}[lane]"
            self._scalars[expr] = self._new_scalar(expr)
        return self._scalars[expr]

    def _new_scalar(self, expr: Expr) -> str:
        match expr:
            case Const(dtype, _, bits):
                text = literal(bits, dtype)
            case Position(_, _, size):
                text = self._function.size(size)
            case Element():
                text = self._place(expr, expr.address) + (" != 0" if expr.dtype == BOOL else "")
            case Apply(dtype, args, op):
                text = operations.on_scalars(op, [self.scalar(arg) for arg in args], args[-1].dtype, dtype)
            case Reduction():
                return self._scalar_reduction(expr)
            case Together():
                return [self.scalar(store) for store in expr.args][-1]
            case Store(dtype, (_, value), combiner):
                name, place = self.scalar(value), self._place(expr.target, expr.target.address)
                combined = combiner and operations.on_scalars(combiner, [place, name], dtype, dtype)
                self._out.line(f"{place} = {combined or name};")
                return name
        return self._out.define(c_type(expr.dtype), text)

    def _place(self, element: Element, address: Size) -> str:
        found = zip(element.looked_up, element.args)
        address = dims.substitute(address, {at: Local(self.scalar(i), at.extent).dim for at, i in found})
        return f"{self._function.pointer(element.buffer)}[{self._function.size(address)}]"

    def _varies(self, expr: Expr) -> bool:
        return self._lanes is not None and not self._in_lane and self._lanes.lane in expr.symbols

    def _fits_a_vector(self, expr: Expr) -> bool:
        assert self._lanes is not None
        return expr.dtype == BOOL or operations.fits_lanes(expr.dtype, self._lanes.dtype)

    def _has_vector_form(self, expr: Expr) -> bool:
        lanes = self._lanes
        assert lanes is not None
        match expr:
            case Apply(_, args, op):
                return operations.has_vector_form(op, args[-1].dtype, expr.dtype, lanes.dtype)
            case Element():
                return lanes.is_run(expr) or lanes.is_alternate(expr)
            case Store():
                return lanes.is_run(expr.target) and (expr.dtype == lanes.dtype or not expr.combiner)
        return isinstance(expr, Reduction) and expr.dtype == lanes.dtype

    def vectors(self, exprs: Sequence[Expr]) -> list[str]:
        """Compute expressions of one form step by step together.

        A CPU looks only so far ahead, and along one chain of dependent operations it would mostly wait.
        """
        exprs = [part for expr in exprs for part in (expr.args if isinstance(expr, Together) else [expr])]
        lanes, fresh = self._lanes, [e for e in dict.fromkeys(exprs) if e not in self._vectors]
        alike = len({(type(e), e.dtype, getattr(e, "op", ""), e.binds) for e in fresh}) == 1 < len(fresh)
        if lanes and alike and all(self._varies(e) and self._has_vector_form(e) for e in fresh):
            match fresh[0]:
                case Store() if any(map(is_high_latency, fresh[0].walk())):
                    self.vectors([store.args[1] for store in fresh])
                case Apply(dtype, _, op):
                    for args in zip(*(expr.args for expr in fresh)):
                        self.vectors(args)
                    if operations.is_transcendental(op, dtype):
                        for start in range(0, len(fresh), _MOST_IN_A_CALL):
                            self._call_on_each(lanes, op, fresh[start : start + _MOST_IN_A_CALL])
                case Reduction():
                    self._vectors.update(zip(fresh, self._vector_reductions(fresh)))
        return [self.vector(expr) for expr in exprs]

    def _call_on_each(self, lanes: Lanes, op: str, calls: Sequence[Expr]) -> None:
        """Each operand is an array of vectors, and the results replace the first."""
        arrays = []
        for args in zip(*(call.args for call in calls)):
            name, operands = self._out.name("t"), ", ".join(map(self.vector, args))
            self._out.line(f"{lanes.c_type(lanes.dtype)} {name}[] = {{{operands}}};")
            arrays.append(name)
        self._out.line(f"{lanes.function(f'{op}_each')}({', '.join(arrays)}, {len(calls)});")
        self._vectors.update({call: f"{arrays[0]}[{i}]" for i, call in enumerate(calls)})

    def _vector_reductions(self, exprs: Sequence[Expr]) -> list[str]:
        totals = [Total(self._out, expr, in_vectors=True) for expr in exprs if isinstance(expr, Reduction)]

        def add() -> None:
            for total in totals:
                self._accumulate(total, total.reduction.args)

        terms = Together(exprs[0].dtype, tuple(expr.args[0] for expr in exprs))
        self.loops(totals[0].reduction.loops, terms, add)
        return [total.finish() for total in totals]

    def vector(self, expr: Expr) -> str:
        if expr not in self._vectors:
            self._vectors[expr] = self._new_vector(expr)
        return self._vectors[expr]

    def _new_vector(self, expr: Expr) -> str:
        lanes = self._lanes
        assert lanes is not None
        kind = lanes.c_type(expr.dtype)
        if not self._varies(expr) and not isinstance(expr, Store):
            spread = (
                lanes.function("truth")
                if expr.dtype == BOOL
                else operations.vector_function("splat", expr.dtype)
            )
            text = f"{spread}({self.scalar(expr)})"
        elif not self._has_vector_form(expr):
            return self._lane_by_lane(expr, lanes)
        elif isinstance(expr, Apply):
            text = operations.on_vectors(
                expr.op, [self.vector(arg) for arg in expr.args], expr.args[-1].dtype, expr.dtype
            )
        elif isinstance(expr, Element):
            text = self._access("load" if lanes.is_run(expr) else "load_alternate", expr, lanes)
        elif isinstance(expr, Store):
            name = self.vector(expr.args[1])
            old = [self._access("load", expr.target, lanes), name] if expr.combiner else []
            new = operations.on_vectors(expr.combiner, old, expr.dtype, expr.dtype) if expr.combiner else name
            self._out.line(self._access("store", expr.target, lanes, new) + ";")
            return name
        else:
            return self._vector_reductions([expr])[0]
        return self._out.define(kind, text)

    def _access(self, action: str, element: Element, lanes: Lanes, *value: str) -> str:
        first = "&" + self._place(element, dims.substitute(element.address, {lanes.lane: 0}))
        args = [first, *value, *filter(None, [lanes.count])]
        function = operations.vector_function(f"{action}_part" if lanes.count else action, element.dtype)
        return f"{function}({', '.join(args)})"

    def _lane_by_lane(self, expr: Expr, lanes: Lanes) -> str:
        stored = self.vector(expr.args[1]) if isinstance(expr, Store) and expr.dtype == lanes.dtype else ""
        self._prepare_lanes(expr, set())
        name = "" if isinstance(expr, Store) else self._out.name("t")
        if name:
            self._out.line(f"{lanes.c_type(expr.dtype)} {name} = {{0}};")
        with self.scope(self._out.loop("lane", 0, lanes.count or lanes.lane.extent)):
            self._in_lane = True
            element = self.scalar(expr)
            self._in_lane = False
            if name:
                self._out.line(f"{name}[lane] = {'-' if expr.dtype == BOOL else ''}{element};")
        return name or stored

    def _prepare_lanes(self, expr: Expr, seen: set[Expr]) -> None:
        """Compute, ahead of a loop over lanes, the operands that need no such loop."""
        for arg in () if isinstance(expr, Reduction) else expr.args:
            is_target = isinstance(expr, Store) and arg is expr.target
            if arg in seen:
                continue
            seen.add(arg)
            if is_target or (
                self._varies(arg) and (isinstance(arg, Element) or not self._has_vector_form(arg))
            ):
                self._prepare_lanes(arg, seen)
            elif self._varies(arg):
                self.vector(arg)
            else:
                self.scalar(arg)

    def _scalar_reduction(self, reduction: Reduction) -> str:
        (body,), loops, vector = reduction.args, reduction.loops, reduction.vector
        if vector is None or self._lanes is not None:
            in_lane = self._in_lane
            self._in_lane = self._lanes is not None  # a reduction among vectors stays scalar throughout
            total = Total(self._out, reduction, in_vectors=False)
            self.loops(loops, body, lambda: self._accumulate(total, [body]))
            self._in_lane = in_lane
            return total.finish()
        total, inner = Total(self._out, reduction, in_vectors=True), loops[-1]
        add = partial(self._accumulate, total, masked=True)
        self.loops(loops, body, lambda: self.vector_loop(inner, 0, inner.extent, body, vector, add), 1)
        across_lanes = f"kiln_reduce_{reduction.op}_v{suffix(reduction.dtype)}({total.finish()})"
        return self._out.define(c_type(reduction.dtype), across_lanes)

    def _accumulate(self, total: Total, terms: Sequence[Expr], *, masked: bool = False) -> None:
        lanes, term = self._lanes, terms[0]
        if not total.in_vectors:
            total.add([self.scalar(term)])
        elif masked and lanes is not None and lanes.count is not None:
            used = f"{lanes.function('first')}({lanes.count})"
            total.add([f"{lanes.function('where')}({used}, {self.vector(term)}, {total.identity})"])
        elif len(terms) == 1 and total.reduction.op == "add" and isinstance(term, Apply) and term.op == "mul":
            total.add_product(*map(self.vector, term.args))
        else:
            total.add(self.vectors(terms))
