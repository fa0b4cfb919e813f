"""ONNX's rules of broadcasting, where they are not NumPy's."""

from collections.abc import Callable, Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.dims import Shape, Size
from onnxkiln.ops.registry import op
from onnxkiln.tensor import Tensor

Binary = Callable[[Tensor, Tensor], Tensor]


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """An operand that must broadcast to `shape` without enlarging it. Its axes of length 1 stay."""
    pairs = list(zip(x.shape[::-1], shape[::-1]))[::-1]
    fits = dims.all_of(*(dims.any_of(dims.eq(have, 1), dims.eq(have, want)) for have, want in pairs))
    tn.require(x.rank <= len(shape) and fits, "cannot broadcast shape {} to {}", x.shape, shape)
    return tn.broadcast_to(x, [1 if have == 1 else want for have, want in pairs])


def exactly(name: str, x: Tensor, shape: Sequence[Size]) -> Tensor:
    """An operand that must have this shape."""
    fits = x.rank == len(shape) and dims.all_of(*map(dims.eq, x.shape, shape))
    tn.require(fits, name + " has shape {}; expected {}", x.shape, shape)
    return tn.reshape(x, shape)


def binary_op(name: str) -> Callable[[Binary], Binary]:
    """Define an operator that broadcasts as NumPy does from opset 7 on, and by its attributes before."""

    def register(function: Binary) -> Binary:
        @op(name)
        def by_attributes(a: Tensor, b: Tensor, *, axis: int | None = None, broadcast: int = 0) -> Tensor:
            if not broadcast:
                return function(a, exactly("without broadcast=1, the second input", b, a.shape))
            if axis is not None and b.size != 1:
                after = a.rank - tn.normal_axis(axis, a.rank) - b.rank
                tn.require(after >= 0, "shape {} does not fit {} from axis {}", b.shape, a.shape, axis)
                b = tn.reshape(b, b.shape + (1,) * after)
            return function(a, fitted(b, a.shape))

        return op(name, since=7)(function)

    return register
