"""`Contract`, the one primitive that the GEMM kernel runs, and the packing of its right operand."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import INT32, DType
from onnxkiln.compiler.formats import BlockFormat
from onnxkiln.compiler.indices import Index, Local
from onnxkiln.compiler.target import Target
from onnxkiln.dims import Shape, Size, Symbol
from onnxkiln.ir.graph import Prim
from onnxkiln.tensor import Tensor, trace

_UNUSUAL_PANEL_COST = 1.08
"""For each multiplication, if a panel is a vector wider or narrower than the target's usual one."""


@dataclass(frozen=True)
class Contract(Prim):
    """`out[*axes, n]` is the sum over `depths` of `a[*index] * b[*axes, n // width, *depths, n % width]`.

    An axis of `b` that has length 1 repeats. A sum stops at `counts`, which may depend on the axes.
    If `a` is int16 or bytes, the sums are int32, and each step of the last depth takes 32 bits of it:
    CPUs multiply and add such groups at once. `b` may have a narrower type than `a`, or be bytes in a block
    format. A step is then a block.

    With `slides`, `b` is not packed: the term is `b[*axes, n + sum(depths * slides)]`, for whole panels.
    """

    axes: tuple[Local, ...]
    depths: tuple[Local, ...]
    counts: Shape
    index: Index
    width: int
    format: BlockFormat | None = None
    slides: Shape | None = None

    @property
    def binds(self) -> frozenset[Symbol]:
        return frozenset([*self.axes, *self.depths])


def variables(prefix: str, shape: Sequence[Size]) -> tuple[Local, ...]:
    return tuple(Local(f"{prefix}{axis}", length) for axis, length in enumerate(shape))


def contract(
    target: Target,
    a: Tensor,
    b: Tensor,
    axes: tuple[Local, ...],
    depths: tuple[Local, ...],
    index: Sequence[Size],
    counts: Sequence[Size] | None = None,
) -> Tensor:
    """`b` is [*axes, *depths, columns]. Packing it is tensor code, so for constant weights it folds away."""
    dtype = INT32 if a.dtype.itemsize < 4 else a.dtype
    columns = b.shape[-1]
    width = panel_width(columns, dtype, target)
    panels = dims.ceil_div(columns, width)
    padded = tn.pad(b, [(0, dims.maximum(panels * width - columns, 0))])
    packed = tn.move_axis(tn.reshape(padded, [*b.shape[:-1], panels, width]), -2, len(axes))
    counts = list(counts or (k.extent for k in depths))
    if (group := dtype.itemsize // a.dtype.itemsize) > 1:
        *outer, last = depths
        counts[-1] = steps = last.extent // group
        step = Local(last.name, steps)
        depths, index = (*outer, step), [dims.substitute(i, {last: group * step.dim}) for i in index]
        packed = tn.move_axis(tn.reshape(packed, [*packed.shape[:-2], steps, group, width]), -2, -1)
        packed = tn.reshape(packed, [*packed.shape[:-2], group * width])
    prim = Contract(axes, depths, tuple(counts), tuple(index), width)
    return record(prim, a, packed, columns, dtype)


def record(prim: Contract, a: Tensor, packed: Tensor, columns: Size, dtype: DType) -> Tensor:
    tracer, shape = trace.current(), (*(x.extent for x in prim.axes), columns)
    assert tracer is not None
    return Tensor(tracer.record(prim, [a.value, packed.value], [(dtype, shape)]).outputs[0])


def panel_width(columns: Size, dtype: DType, target: Target) -> int:
    lanes = target.lanes(dtype)
    return lanes * _panel_vectors(columns, lanes, target.panel_vectors)


def _panel_vectors(columns: Size, lanes: int, usual: int) -> int:
    """The usual width is fastest, unless it would be padded by much."""
    if isinstance(columns, dims.Dim) or usual == 1:
        return usual
    needed = -(-columns // lanes)
    if needed <= usual + 1:
        return needed

    def cost(vectors: int) -> float:
        return -(-needed // vectors) * vectors * (1 if vectors == usual else _UNUSUAL_PANEL_COST)

    return min(range(max(usual - 1, 2), usual + 2), key=cost)
