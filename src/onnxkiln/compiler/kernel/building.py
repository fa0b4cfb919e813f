"""The kernel pass: each fusion group becomes a loop nest or a product, by composing index functions."""

from dataclasses import replace

import numpy as np

from onnxkiln import dims
from onnxkiln.base.dtypes import INT64, Array
from onnxkiln.compiler.buffers import BufferView, placeholder
from onnxkiln.compiler.expr import Apply, Const, Element, Expr, Position, Reduction, Store
from onnxkiln.compiler.indices import (
    Index,
    Local,
    ResultIndex,
    SourceIndex,
    broadcast_index,
    is_bijection,
    linear,
    nest,
    stride,
    unravel,
)
from onnxkiln.compiler.kernel.loops import merge_loops
from onnxkiln.compiler.kernels import Depth, Gemm, Nest, Pointer
from onnxkiln.compiler.passes.contraction import Contract
from onnxkiln.compiler.plan.fusion import operand_indices
from onnxkiln.compiler.plan.placement import view_of
from onnxkiln.compiler.plan.planner import FusionPlan
from onnxkiln.compiler.program import FusedProduct, FusionGroup, Program, Step, map_steps
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Size, Symbol
from onnxkiln.ir.control import FromSizes
from onnxkiln.ir.elementwise import Bitcast, Cast, Iota, Map, Reduce
from onnxkiln.ir.graph import Value
from onnxkiln.ir.indexing import Gather, Scatter, View


def build_kernels(plan: FusionPlan, target: Target) -> Program:
    def build(step: Step) -> Step:
        if not isinstance(step, FusionGroup):
            return step
        return _gemm(step, step.product, plan) if step.product else _nest(step, plan)

    return replace(plan.program, steps=map_steps(plan.program.steps, build))


def _nest(group: FusionGroup, plan: FusionPlan) -> Nest:
    composer, shape = _Composer(plan, group.origin), group.value.shape
    if group.scatter is None:
        loops, index = nest(shape, plan.layouts.order(group.value))
        return Nest(loops, composer.store(group, index), composer.origins)
    assert isinstance(group.scatter.prim, Scatter)
    (x, updates, *lookups), (loops, index) = group.scatter.inputs, nest(shape, range(len(shape)))
    outer, inner = index[: len(lookups[0].shape)], index[len(lookups[0].shape) :]
    found = [composer.value(lookup, broadcast_index(outer, lookup.shape)) for lookup in lookups]
    target = _looked_up(x, group.target, (), found, inner)
    body = Store(x.dtype, (target, composer.value(updates, index)), group.scatter.prim.combiner)
    return Nest(loops, body, composer.origins, ordered=True)


def _gemm(group: FusionGroup, product: FusedProduct, plan: FusionPlan) -> Gemm:
    node, a, b = product.node, product.a, product.b
    prim, (result,), packed = node.prim, node.outputs, node.inputs[1].shape
    assert isinstance(prim, Contract)
    batches = [axis for axis, length in zip(prim.axes, packed) if length != 1]
    rows = [axis for axis in prim.axes if axis not in batches]
    row = Local("row", dims.product(axis.extent for axis in rows))
    column = Local("column", result.shape[-1])
    at: dict[Symbol, Size] = dict(zip(rows, unravel(row.dim, [axis.extent for axis in rows])))

    sums = Element(result.dtype, (), placeholder("stack", result.dtype), row.dim + column.dim)
    composer = _Composer(plan, node.origin)
    index = (*(at.get(axis, axis.dim) for axis in prim.axes), 0 if column.extent == 1 else column.dim)
    epilogue = composer.epilogue(group, product, index, sums)

    a_address = a.address(prim.index)
    b_outer = [axis.dim if axis in batches else 0 for axis in prim.axes]
    if prim.slides is None:
        b_address = b.address((*b_outer, 0, *(k.dim for k in prim.depths), 0))
        panel_size = dims.product(packed[len(prim.axes) + 1 :])
    else:
        offset = dims.total(k.dim * slide for k, slide in zip(prim.depths, prim.slides))
        b_address, panel_size = b.address((*b_outer, 0)) + offset, prim.width
    depths: list[Depth] = []
    for k, count in zip(prim.depths, prim.counts):
        a_stride, b_stride = stride(a_address, k), stride(b_address, k)
        assert a_stride is not None and b_stride is not None
        if depths and (depths[-1].a_stride, depths[-1].b_stride) == (a_stride * count, b_stride * count):
            count *= depths.pop().count
        if count != 1:
            depths.append(Depth(count, a_stride, b_stride))
    start: dict[Symbol, Size] = dict.fromkeys(prim.depths, 0)
    return Gemm(
        tuple(batches),
        row,
        column,
        tuple(depths) or (Depth(1, 0, 0),),
        Pointer(a.buffer, dims.recombined(dims.substitute(a_address, at | start))),
        Pointer(b.buffer, dims.substitute(b_address, start)),
        prim.width,
        panel_size,
        prim.format,
        prim.slides is not None,
        int(b.buffer.nbytes) if b.buffer.kind == "weight" else 0,
        sums,
        epilogue,
        composer.origins,
    )


class _Composer:
    def __init__(self, plan: FusionPlan, origin: str) -> None:
        self._views, self._layouts = plan.views, plan.layouts
        self._given: dict[Value, Expr] = {}
        self._done: dict[tuple[Value, Index], Expr] = {}
        self._origins = {origin: None}

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(filter(None, self._origins))

    def epilogue(self, group: FusionGroup, product: FusedProduct, index: Index, element: Expr) -> Expr:
        """Finish and store an element of the product, following its index to the group's value."""
        self._given = {product.node.outputs[0]: element}
        for node in product.path:
            added = (0,) * (len(node.outputs[0].shape) - len(index))
            index = ResultIndex.of(node)(index) if is_bijection(node) else added + index
        return self.store(group, index)

    def store(self, group: FusionGroup, index: Index) -> Expr:
        value, view = group.value, group.target
        compute = self.value if group.copies or value in self._given else self._computed
        place = Element(value.dtype, (), view.buffer, view.address(index))
        return Store(value.dtype, (place, compute(value, index)))

    def value(self, value: Value, index: Index) -> Expr:
        if value in self._given:
            return self._given[value]
        if (value, index) not in self._done:
            if value.data is not None and (plain := _without_memory(value.data, index)) is not None:
                result = plain
            elif (view := self._views.get(value)) is not None:
                result = Element(value.dtype, (), view.buffer, view.address(index))
            else:
                result = self._computed(value, index)
            self._done[value, index] = result
        return self._done[value, index]

    def _computed(self, value: Value, index: Index) -> Expr:
        node, dtype = value.node, value.dtype
        assert node is not None
        if isinstance(node.prim, View):
            return self.value(node.inputs[0], SourceIndex.of(node)(index))
        loops, indices = operand_indices(node, index, self._layouts)
        args = tuple(map(self.value, node.inputs[len(node.inputs) - len(indices) :], indices))
        self._origins[node.origin] = None
        match node.prim:
            case Map(op):
                return Apply(dtype, args, op)
            case Cast() | Bitcast():
                return Apply(dtype, args, "cast" if isinstance(node.prim, Cast) else "bitcast")
            case Reduce(op):
                loops, body = merge_loops(loops, args[0])
                return Reduction(dtype, (body,), op, loops)
            case Iota():
                return Position(INT64, (), index[0])
            case FromSizes(_, shape, elements):
                position, chosen = linear(index, shape), elements[-1]
                for i, element in enumerate(elements[:-1]):
                    chosen = dims.select(dims.eq(position, i), element, chosen)
                size = Position(INT64, (), chosen)
                return size if dtype == INT64 else Apply(dtype, (size,), "cast")
            case Gather(_, axis):
                x, after = node.inputs[0], index[axis + len(node.inputs[1].shape) :]
                view = view_of(x, self._views, self._views.__getitem__)
                return _looked_up(x, view, index[:axis], list(args), after)
        raise AssertionError(node.prim)


def _looked_up(x: Value, view: BufferView, before: Index, found: list[Expr], after: Index) -> Element:
    """The element of `x` whose index has expressions in the middle."""
    middle: list[Size] = []
    bound: dict[Local, Expr] = {}
    for expr, length in zip(found, x.shape[len(before) :]):
        if isinstance(expr, Position):
            middle.append(expr.size)
        else:
            variable = Local(f"at{len(bound)}", length)
            bound[variable] = expr
            middle.append(variable.dim)
    address = view.address((*before, *middle, *after))
    used = {variable: expr for variable, expr in bound.items() if variable in dims.symbols_of(address)}
    return Element(x.dtype, tuple(used.values()), view.buffer, address, tuple(used))


def _without_memory(data: Array, index: Index) -> Expr | None:
    """A constant's element, if the constant is one number repeated or is `iota`."""
    bits = data.view(f"u{data.itemsize}")
    if not data.size or (bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all()):
        return Const.of(data.flat[0] if data.size else 0, data.dtype)
    if data.dtype == INT64 and np.array_equal(data.ravel(), np.arange(data.size)):
        return Position(INT64, (), linear(index, data.shape))
    return None
