"""Making tensors, and rearranging them by their shapes alone."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from onnxkiln import dims
from onnxkiln.base.dtypes import STRING, DType
from onnxkiln.dims import Shape, Size
from onnxkiln.errors import OperandError
from onnxkiln.ir.elementwise import Iota
from onnxkiln.ir.indexing import Broadcast, Concat, Pad, Reshape, Slice, Transpose, Windows
from onnxkiln.tensor.core import Operand, Tensor, aligned, apply, constant, same_dtype, scalar, simplest
from onnxkiln.tensor.trace import assume, require

_MOST_ELEMENTS = 1 << 56
_LARGE_MULTIPLE = 1 << 26
_MOST_AXES = 64

SHORT_AXIS = "a window that spans {} does not fit a padded axis of length {}"


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise OperandError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> list[int]:
    result = [normal_axis(axis, rank) for axis in axes]
    if len(set(result)) != len(result):
        raise OperandError(f"the axes {result} name one axis twice")
    return result


def agreed(what: str, *sizes: Size) -> Size:
    """The one length that these must all be."""
    result = simplest(*sizes)
    for size in dict.fromkeys(sizes):
        pair = [size, result] if size == sizes[0] else [result, size]
        require(dims.eq(size, result), f"{what} must agree, but they are {{}}", pair)
    return result


def valid_shape(shape: Sequence[Size]) -> Shape:
    """A new shape, checked. Its lengths may have come from data."""
    for size in shape:
        require(dims.ge(size, 0), "the shape {} has a negative length", shape)
    require(len(shape) <= _MOST_AXES, "a tensor cannot have {} axes", len(shape))
    # An empty tensor has strides too, so an axis of length 0 excuses none of the others.
    count = dims.product(dims.maximum(size, 1) for size in shape)
    if _may_overflow(count):
        require(dims.le(count, _MOST_ELEMENTS), "the shape {} has too many elements", shape)
    return tuple(map(_checked_length, shape))


def _checked_length(size: Size) -> Size:
    """A length that was required not to be negative. Saying so lets later proofs use it."""
    return size if _is_plain(size) else dims.maximum(size, 0)


def _may_overflow(count: Size) -> bool:
    """A small multiple of the inputs' lengths needs no check, which would keep a batch from being sliced."""
    symbols = dims.symbols_of(count)
    if any(symbol.opaque for symbol in symbols):
        return True
    return dims.substitute(count, dict.fromkeys(symbols, 1)) >= _LARGE_MULTIPLE


def _is_plain(size: Size) -> bool:
    return all(symbol.low is not None and symbol.low >= 0 for symbol in dims.symbols_of(size))


def iota(length: Size) -> Tensor:
    """0, 1, ..., length - 1, as int64."""
    return apply(Iota(valid_shape([length])[0]))


def full(shape: Sequence[Size], fill: Operand, dtype: DType) -> Tensor:
    return broadcast_to(scalar(fill, dtype), shape)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Every length is given: 0 and -1 have no special meaning."""
    if tuple(shape) == x.shape:
        return x
    if dims.product(shape) != x.size or not all(map(_is_plain, shape)):
        require(dims.eq(dims.product(shape), x.size), "cannot reshape {} to {}", x.shape, shape)
        shape = valid_shape(shape)
    elif x.size == 0 or len(shape) > _MOST_AXES or any(dims.lt(size, 0) == 1 for size in shape):
        valid_shape(shape)
    if (node := x.held.node) is not None and isinstance(node.prim, Reshape):
        x = Tensor(node.inputs[0], x.dtype)
    return x if tuple(shape) == x.shape else apply(Reshape(tuple(shape)), x)


def flatten(x: Tensor) -> Tensor:
    return reshape(x, [x.size])


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """Insert axes of length 1 at these positions of the result."""
    rank = x.rank + len(axes)
    new, old = normal_axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    gone = normal_axes(axes, x.rank)
    for axis in gone:
        require(dims.eq(x.shape[axis], 1), "cannot squeeze axis {} of shape {}", axis, x.shape)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector laid along one axis, to broadcast against a tensor of this rank."""
    axis = normal_axis(axis, rank)
    return reshape(vector, [vector.size if i == axis else 1 for i in range(rank)])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise OperandError(f"{list(order)} is not a permutation of the axes of a tensor of rank {x.rank}")
    if (node := x.held.node) is not None and isinstance(node.prim, Transpose):
        x, order = Tensor(node.inputs[0], x.dtype), [node.prim.order[axis] for axis in order]
    if list(order) == list(range(x.rank)):
        return x
    return apply(Transpose(tuple(x.shape[axis] for axis in order), tuple(order)), x)


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normal_axis(target, x.rank), order.pop(normal_axis(source, x.rank)))
    return transpose(x, order)


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    message = "cannot broadcast shape {} to {}"
    require(x.rank <= len(shape), message, x.shape, shape)
    target = valid_shape(shape)
    for have, want in zip(reversed(x.shape), reversed(target)):
        require(dims.any_of(dims.eq(have, want), dims.eq(have, 1)), message, x.shape, shape)
    x = aligned(x, target)
    return x if x.shape == target else apply(Broadcast(target), x)


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    """Elements `start`, `start + step`, ... of one axis, `length` of them. All must exist."""
    axis = normal_axis(axis, x.rank)
    total = x.shape[axis]
    ends = (start, start + (length - 1) * step)
    inside = dims.all_of(
        dims.gt(length, 0), *(dims.ge(i, 0) for i in ends), *(dims.lt(i, total) for i in ends)
    )
    message = "cannot take {} elements from position {} of an axis of length {}"
    require(dims.any_of(dims.eq(length, 0), inside), message, length, start, total)
    return _slice(x, axis, start, length, step)


def slice_axis(x: Tensor, axis: int, start: Size | None, stop: Size | None, step: Size = 1) -> Tensor:
    """`x[start:stop:step]` on one axis. Negative positions count from the end, and all are clamped."""
    axis = normal_axis(axis, x.rank)
    n = x.shape[axis]
    require(dims.ne(step, 0), "a slice's step cannot be 0")
    forward = dims.gt(step, 0)

    def position(given: Size, low: Size, high: Size) -> Size:
        if isinstance(given, int) and abs(given) > _MOST_ELEMENTS:
            return high if given > 0 else dims.minimum(low, high)
        return dims.clamp(dims.select(dims.lt(given, 0), given + n, given), low, high)

    far = 2 * _MOST_ELEMENTS
    start = dims.select(forward, 0, far) if start is None else start
    stop = dims.select(forward, far, -far) if stop is None else stop
    first = position(start, 0, n - 1 + forward)
    last = position(stop, forward - 1, n - 1 + forward)
    step = dims.clamp(step, -far, far)
    distance = dims.maximum(dims.select(forward, last - first, first - last), 0)
    stride = dims.maximum(dims.maximum(step, -step), 1)
    if isinstance(stride, int) and stride > _MOST_ELEMENTS:
        return _slice(x, axis, first, dims.minimum(distance, 1), 1)
    return _slice(x, axis, first, dims.ceil_div(distance, stride), step)


def flip(x: Tensor, axis: int) -> Tensor:
    axis = normal_axis(axis, x.rank)
    return _slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _slice(x: Tensor, axis: int, start: Size, length: Size, step: Size) -> Tensor:
    if (start, length, step) == (0, x.shape[axis], 1):
        return x

    def placed(size: Size, others: Sequence[Size]) -> Shape:
        return (*others[:axis], size, *others[axis + 1 :])

    return apply(Slice(placed(length, x.shape), placed(start, [0] * x.rank), placed(step, [1] * x.rank)), x)


def split(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    axis = normal_axis(axis, x.rank)
    total = x.shape[axis]
    for length in lengths:
        require(dims.ge(length, 0), "cannot split off a part of the negative length {}", length)
        if not _is_plain(length):  # huge lengths could overflow, and add up to the total
            require(
                dims.le(length, total), "cannot split {} elements off an axis of length {}", length, total
            )
    *starts, end = accumulate(lengths, initial=0)
    require(dims.eq(end, total), "cannot split an axis of length {} into {}", total, lengths)
    return [_slice(x, axis, start, _checked_length(length), 1) for start, length in zip(starts, lengths)]


def concat(parts: Sequence[Tensor], axis: int, *, ignore_empty: bool = False) -> Tensor:
    """With `ignore_empty`, a part that has length 0 on the axis may have any lengths on the others."""
    same_dtype(*parts)
    if len({part.rank for part in parts}) != 1:
        raise OperandError(f"cannot join shapes of different ranks: {[list(part.shape) for part in parts]}")
    axis = normal_axis(axis, parts[0].rank)
    counted = [dims.gt(part.shape[axis], 0) if ignore_empty else 1 for part in parts]
    shape = tuple(
        sum(sizes) if i == axis else _agreed_among(f"the lengths of axis {i}", sizes, counted)
        for i, sizes in enumerate(zip(*(part.shape for part in parts)))
    )
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else apply(Concat(shape, axis), *parts)


def _agreed_among(what: str, sizes: Sequence[Size], counted: Sequence[Size]) -> Size:
    """As `agreed`, for the sizes whose condition holds. Where none does, it is the first size."""
    pairs = list(dict.fromkeys(zip(sizes, counted)))
    result = simplest(*sizes)
    if certain := [size for size, counts in pairs if counts == 1]:
        result = agreed(what, *certain)
    elif not all(assume(dims.eq(size, result)) for size, _ in pairs):
        result = sizes[0]
        for size, counts in reversed(pairs):
            result = dims.select(counts, size, result)
    for size, counts in pairs:
        if counts != 1:
            fits = dims.any_of(1 - counts, dims.eq(size, result))
            require(fits, f"{what} must agree, but they are {{}}", [result, size])
    return result


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pad(
    x: Tensor, widths: Sequence[tuple[Size, Size]], mode: str = "constant", fill: "Operand | None" = None
) -> Tensor:
    """Extend the last axes by (before, after) each. Negative widths crop first.

    The modes are NumPy's `constant`, `reflect`, `edge` and `wrap`.
    """
    widths = [(0, 0)] * (x.rank - len(widths)) + list(widths)
    if all(pair == (0, 0) for pair in widths):
        return x
    for width in (
        width for pair in widths for width in pair if isinstance(width, int) or not _is_plain(width)
    ):
        # Huge widths of opposite signs would cancel in the shape, but overflow on the way there.
        require(dims.le(dims.maximum(width, -width), _MOST_ELEMENTS), "a pad of {} is too large", width)
    shape = valid_shape([n + low + high for n, (low, high) in zip(x.shape, widths)])
    before = []
    for axis, (n, (low, high)) in enumerate(zip(x.shape, widths)):
        if dims.ge(low, 0) != 1 or dims.ge(high, 0) != 1:
            first = dims.clamp(-low, 0, n)
            x = _slice(x, axis, first, dims.maximum(n + dims.minimum(high, 0) - first, 0), 1)
            low = dims.clamp(low, 0, shape[axis])
        before.append(low)
        if mode != "constant" and x.shape[axis] != shape[axis]:
            possible = dims.any_of(dims.gt(x.shape[axis], 0), dims.eq(dims.product(shape), 0))
            require(possible, f"axis {{}} is empty, so it cannot be padded in {mode} mode", axis)
    if x.shape == shape:
        return x
    if mode != "constant":
        return apply(Pad(shape, tuple(before), mode), x)
    filler = (
        constant("") if fill is None and x.dtype == STRING else scalar(0 if fill is None else fill, x.dtype)
    )
    return apply(Pad(shape, tuple(before), mode), x, reshape(filler, []))


def window_counts(
    lengths: Sequence[Size], taps: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> list[Size]:
    """How many windows fit along each axis."""
    if min([*strides, *dilations]) < 1:
        raise OperandError(f"strides {list(strides)} and dilations {list(dilations)} must be positive")
    counts = []
    for n, count, stride, dilation in zip(lengths, taps, strides, dilations, strict=True):
        span = (count - 1) * dilation + 1
        require(dims.all_of(dims.gt(count, 0), dims.ge(n + stride, span)), SHORT_AXIS, span, n)
        counts.append((n - span) // stride + 1)
    return counts


def windows(x: Tensor, taps: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """Sliding windows over the last axes: [..., *lengths] becomes [..., *positions, *taps]."""
    counts = window_counts(x.shape[x.rank - len(taps) :], taps, strides, dilations)
    return first_windows(x, counts, taps, strides, dilations)


def first_windows(
    x: Tensor, counts: Sequence[Size], taps: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """As `windows`, with so many on each axis. The caller has seen to it that they fit."""
    shape = (*x.shape[: x.rank - len(taps)], *counts, *taps)
    return apply(Windows(shape, tuple(strides), tuple(dilations)), x)
