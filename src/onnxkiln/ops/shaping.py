"""Operators that make, measure or rearrange tensors without looking at their elements."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base.dtypes import FLOAT32, INT64, STRING, Array
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.reductions import distinct_axes, one_axis
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.counting import distance


@op("Identity")
def identity(x: Item) -> tuple[Item]:
    return (x,)


@op("Constant")
def constant(**attributes: object) -> Tensor:
    if len(attributes) != 1:
        raise ModelError(f"expected exactly one attribute, found {sorted(attributes)}")
    ((name, value),) = attributes.items()
    kind = name.removeprefix("value_").removesuffix("s")
    return tn.constant(value, {"float": FLOAT32, "int": INT64, "string": STRING}.get(kind))


@op("ConstantOfShape", since=9)
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = tn.constant(0, FLOAT32) if value is None else tn.reshape(tn.constant(value), [])
    return tn.broadcast_to(fill, _lengths(shape))


def _lengths(vector: Tensor) -> list[Size]:
    if vector.rank > 1:
        raise OperandError(f"expected a vector of integers, found shape {list(vector.shape)}")
    return vector.sizes()


@op("Shape")
def shape_(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return tn.from_sizes(x.shape[start:end])


@op("Size")
def size(x: Tensor) -> Tensor:
    return tn.scalar(x.size, INT64)


@op("Reshape")
def reshape_by_attribute(x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is None:
        raise ModelError("the attribute 'shape' is missing")
    return reshape(x, shape)


@op("Reshape", since=5)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = _lengths(shape)

    def require(condition: Size, reason: str) -> None:
        tn.require(condition, "cannot reshape {} to {}: " + reason, x.shape, wanted)

    lengths = []
    for axis, length in enumerate(wanted):
        require(dims.ge(length, -1), "a length is below -1")
        if not allowzero and axis >= x.rank:
            require(dims.ne(length, 0), f"the 0 at position {axis} has no axis to copy")
        elif not allowzero:
            copied = dims.select(dims.eq(length, 0), x.shape[axis], length)
            usual = copied == length or (not _from_data(length) and tn.assume(dims.gt(length, 0)))
            length = length if usual else copied
        lengths.append(length)

    open_ = [dims.lt(length, 0) for length in lengths]
    if any(flag != 0 for flag in open_):
        require(dims.le(sum(open_), 1), "more than one length is -1")
        rest = dims.product(dims.select(flag, 1, length) for flag, length in zip(open_, lengths))
        require(dims.any_of(dims.eq(sum(open_), 0), dims.gt(rest, 0)), "beside a 0, -1 could be any length")
        lengths = [dims.select(flag, x.size // rest, length) for flag, length in zip(open_, lengths)]
    require(dims.eq(dims.product(lengths), x.size), "the numbers of elements differ")
    return tn.reshape(x, lengths)


def _from_data(length: Size) -> bool:
    return any(symbol.opaque for symbol in dims.symbols_of(length))


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else tn.normal_axis(axis, x.rank)
    return tn.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@op("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None or axes.size == 0:
        return tn.reshape(x, [length for length in x.shape if dims.ne(length, 1)])
    return tn.squeeze(x, *distinct_axes(axes.ints(), x.rank))


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return tn.unsqueeze(x, *axes.ints())


@op("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return tn.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@op("Expand", since=8)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return tn.broadcast_to(x, tn.broadcast_shapes(x.shape, tuple(_lengths(shape))))


@op("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = _lengths(repeats)
    if len(counts) != x.rank:
        raise OperandError(f"there are {len(counts)} repeats for a tensor of rank {x.rank}")
    spaced = tn.unsqueeze(x, *range(0, 2 * x.rank, 2))
    repeated = tn.broadcast_to(spaced, [length for pair in zip(counts, x.shape) for length in pair])
    return tn.reshape(repeated, [a * b for a, b in zip(repeated.shape[::2], repeated.shape[1::2])])


@op("Tile")
def tile_one_axis(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    count, chosen = _whole("tiles", tiles).as_size(), one_axis(_whole("axis", axis), x.rank)
    return tile(x, tn.from_sizes([count if i == chosen else 1 for i in range(x.rank)]))


def _whole(name: str, x: Tensor) -> Tensor:
    """The first opset gives some counts the type of the data, which is a float."""
    whole = tn.cast(x, INT64)
    tn.require_all(tn.equal(tn.cast(whole, x.dtype), x), f"the input '{name}' must hold whole numbers")
    return whole


@op("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    return tn.concat(parts, axis, ignore_empty=True)


@op("Split")
def split_1(
    x: Tensor, lengths: Tensor | None = None, split: Tensor | None = None, *, axis: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    if lengths is not None and split is not None:
        raise ModelError("it has 'split' both as an input and as an attribute")
    return split_(x, split if lengths is None else _whole("split", lengths), axis=axis, outputs=outputs)


@op("Split", since=2)
def split_(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    total = x.shape[tn.normal_axis(axis, x.rank)]
    if split is not None and split.size != 0:
        if num_outputs is not None:
            raise ModelError("it has both the input 'split' and the attribute 'num_outputs'")
        lengths = _lengths(split)
    elif num_outputs is None:
        tn.require(dims.eq(total % outputs, 0), "cannot split {} elements in {} equal parts", total, outputs)
        lengths = [total // outputs] * outputs
    else:
        choice("num_outputs", num_outputs, outputs)
        chunk = dims.ceil_div(total, outputs)
        return tuple(tn.slice_axis(x, axis, i * chunk, (i + 1) * chunk) for i in range(outputs))
    if len(lengths) != outputs:
        raise OperandError(f"there are {len(lengths)} lengths for {outputs} outputs")
    return tuple(tn.split(x, axis, lengths))


@op("Slice")
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    is_counted_by_data = any(symbol.opaque for symbol in dims.symbols_of(starts.size, ends.size))
    if is_counted_by_data and starts.rank == ends.rank == 1:
        starts, ends, steps = _of_fixed_length(x.rank, starts, ends, axes, steps)
    firsts = _lengths(starts)
    chosen = tn.normal_axes(range(len(firsts)) if axes is None else axes.ints(), x.rank)
    columns = (chosen, firsts, _lengths(ends), [1] * len(firsts) if steps is None else _lengths(steps))
    if len(set(map(len, columns))) != 1:
        raise OperandError(f"axes, starts, ends and steps differ in length: {list(map(len, columns))}")
    for axis, start, end, step in zip(*columns):
        x = tn.slice_axis(x, axis, start, end, step)
        if step == 1 and (most := distance(starts.held, ends.held) or 0) > 0:
            x = tn.reshape(x, [dims.minimum(n, most) if i == axis else n for i, n in enumerate(x.shape)])
    return x


def _of_fixed_length(
    rank: int, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None
) -> list[Tensor]:
    """A Slice's starts, ends and steps, where data decides how many there are. Usually there is one."""
    given = [x for x in (axes, starts, ends, steps) if x is not None]
    count = tn.agreed("the lengths of axes, starts, ends and steps", *(x.size for x in given))
    if axes is None and isinstance(count, dims.Dim) and tn.assume(dims.eq(count, 1)):
        count = 1
    tn.require(dims.le(count, rank), "cannot slice {} axes of a tensor of rank {}", count, rank)
    most = int(min(rank, dims.bounds(count)[1]))

    def fixed(x: Tensor | None, for_whole_axis: int) -> Tensor:
        if axes is not None or isinstance(count, int):
            return tn.full([count], for_whole_axis, INT64) if x is None else tn.reshape(x, [count])
        rest = tn.full([most], for_whole_axis, INT64)
        return rest if x is None else tn.narrow(tn.concat([tn.cast(x, INT64), rest], 0), 0, 0, most)

    return [fixed(starts, 0), fixed(ends, 2**63 - 1), fixed(steps, 1)]


@op("Pad", since=11)
def pad(
    x: Tensor,
    pads: Tensor,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    choice("mode", mode, "constant", "reflect", "edge", "wrap")
    chosen = tn.normal_axes(range(x.rank) if axes is None else axes.ints(), x.rank)
    amounts = _lengths(pads)
    if len(amounts) != 2 * len(chosen):
        raise OperandError(f"expected {2 * len(chosen)} pads for {len(chosen)} axes, found {len(amounts)}")
    widths = dict(zip(chosen, zip(amounts, amounts[len(chosen) :])))
    fill = None if constant_value is None or constant_value.size == 0 else constant_value
    return tn.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)], mode, fill)


@op("Pad", since=2)
def pad_by_attributes(
    x: Tensor, pads: Tensor, value: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    return pad(x, pads, value, mode=mode)


@op("Pad")
def pad_by_paddings(
    x: Tensor, paddings: Tensor, value: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    return pad(x, paddings, value, mode=mode)
