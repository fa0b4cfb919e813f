"""Sequences, which are lists of tensors or else packed, and optionals, which are their element or None."""

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import INT64, Type
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.registry import Body, choice, op
from onnxkiln.tensor import Item, Tensor
from onnxkiln.tensor.packed import NeedsList, PackedSequence

_OUT_OF_RANGE = "position {} is out of range for a sequence of length {}"
_EMPTY = "the sequence is empty, so the result has no shape"


def _elements(sequence: Item) -> list[Tensor]:
    if isinstance(sequence, PackedSequence):
        raise NeedsList(sequence)
    if not isinstance(sequence, list):
        raise OperandError("expected a sequence of tensors")
    return sequence


def _check_single(position: Tensor) -> None:
    tn.require(dims.eq(position.size, 1), "expected one position, found shape {}", position.shape)


def _place(position: Tensor, length: int, last: int) -> int:
    """A position from `-length` to `last`, counted from the front."""
    _check_single(position)
    (place,) = position.ints()
    tn.require(-length <= place <= last, _OUT_OF_RANGE, place, length)
    return place + length if place < 0 else place


@op("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    choice("dtype", dtype, *dtypes.BY_CODE)
    return []


@op("SequenceConstruct", since=11)
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@op("SequenceLength", since=11)
def sequence_length(sequence: Item) -> Tensor:
    if isinstance(sequence, PackedSequence):
        return sequence.length()
    return tn.constant(len(_elements(sequence)), INT64)


@op("SequenceAt", since=11)
def sequence_at(sequence: Item, position: Tensor) -> Tensor:
    if isinstance(sequence, PackedSequence):
        pack = sequence.readable()
        _check_single(position)
        place, length = position.as_size(), pack.count
        tn.require(dims.all_of(dims.ge(place, -length), dims.lt(place, length)), _OUT_OF_RANGE, place, length)
        return pack.element(dims.select(dims.lt(place, 0), place + length, place))
    elements = _elements(sequence)
    if position.known is None and len({x.shape for x in elements}) == 1:
        return tn.at(tn.stack(elements, 0), 0, position.as_size())  # one trace serves every position
    return elements[_place(position, len(elements), len(elements) - 1)]


@op("SequenceInsert", since=11)
def sequence_insert(sequence: Item, tensor: Tensor, position: Tensor | None = None) -> Item:
    if isinstance(sequence, PackedSequence) and position is None:
        return sequence.extended([tensor])
    elements = _elements(sequence)
    tn.same_dtype(tensor, *elements[:1])
    place = len(elements) if position is None else _place(position, len(elements), len(elements))
    return [*elements[:place], tensor, *elements[place:]]


@op("SequenceErase", since=11)
def sequence_erase(sequence: Item, position: Tensor | None = None) -> list[Tensor]:
    elements = _elements(sequence)
    place = _place(tn.constant(-1) if position is None else position, len(elements), len(elements) - 1)
    return elements[:place] + elements[place + 1 :]


@op("SplitToSequence", since=11)
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    total = x.shape[tn.normal_axis(axis, x.rank)]
    if split is None:
        return [tn.narrow(x, axis, i, 1) if keepdims else tn.at(x, axis, i) for i in range(int(total))]
    if split.rank > 1:
        raise OperandError(f"expected a scalar or a vector as 'split', found shape {list(split.shape)}")
    return tn.split(x, axis, split.sizes() if split.rank else _chunks(total, *split.ints()))


def _chunks(total: Size, chunk: int) -> list[Size]:
    tn.require(chunk > 0, "cannot split into chunks of length {}", chunk)
    return [dims.minimum(chunk, total - i * chunk) for i in range(int(dims.ceil_div(total, chunk)))]


@op("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: Item, *, axis: int, new_axis: int = 0) -> Tensor:
    choice("new_axis", new_axis, 0, 1)
    if isinstance(sequence, PackedSequence):
        pack = sequence.readable()
        tn.require(dims.gt(pack.count, 0), _EMPTY)
        return pack.stack(axis) if new_axis else pack.concat(axis)
    tn.require(len(_elements(sequence)) > 0, _EMPTY)
    return tn.stack(sequence, axis) if new_axis else tn.concat(sequence, axis, ignore_empty=True)


@op("SequenceMap", since=17)
def sequence_map(sequence: Item, *others: Item, body: Body) -> tuple[list[Tensor], ...]:
    if body.input_count != 1 + len(others):
        raise ModelError(f"its body has {body.input_count} inputs; expected {1 + len(others)}")
    count = len(_elements(sequence))
    columns = [
        [item] * count if isinstance(item, Tensor) else _elements(item) for item in (sequence, *others)
    ]
    tn.agreed("the lengths of the sequences", *map(len, columns))
    rows = [body(*arguments) for arguments in zip(*columns)]
    return tuple([row[i] for row in rows] for i in range(body.output_count))


@op("Optional", since=15)
def optional(element: Item = None, *, type: Type | None = None) -> Item:
    if element is None and type is None:
        raise ModelError("it needs an input or the attribute 'type'")
    return element


@op("OptionalHasElement", since=15)
def optional_has_element(element: Item = None) -> Tensor:
    return tn.constant(element is not None)


@op("OptionalGetElement", since=15)
def optional_get_element(element: Item) -> Item:
    if element is None:
        raise OperandError("the optional is empty")
    return element
