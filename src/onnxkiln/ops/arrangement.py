"""Fixed patterns of moving elements: between space and depth, about the centre, and back in time."""

from collections.abc import Sequence

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.dims import Shape
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.registry import choice, op
from onnxkiln.tensor import Tensor


def _image_shape(x: Tensor, blocksize: int, mode: str) -> Shape:
    choice("mode", mode, "DCR", "CRD")
    if blocksize < 1:
        raise ModelError(f"the attribute 'blocksize' is {blocksize}; expected a positive number")
    if x.rank != 4:
        raise OperandError(f"expected shape [batch, channels, height, width], found {list(x.shape)}")
    return x.shape


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, channels, h, w), b = _image_shape(x, blocksize, mode), blocksize
    tn.require(dims.eq(channels % (b * b), 0), "{} channels do not make blocks of {} by {}", channels, b, b)
    c = channels // (b * b)
    if mode == "DCR":
        blocks = tn.transpose(tn.reshape(x, [n, b, b, c, h, w]), (0, 3, 4, 1, 5, 2))
    else:
        blocks = tn.transpose(tn.reshape(x, [n, c, b, b, h, w]), (0, 1, 4, 2, 5, 3))
    return tn.reshape(blocks, [n, c, h * b, w * b])


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, height, width), b = _image_shape(x, blocksize, mode), blocksize
    whole = dims.all_of(dims.eq(height % b, 0), dims.eq(width % b, 0))
    tn.require(whole, "an image of {} by {} does not divide into blocks of {}", height, width, b)
    h, w = height // b, width // b
    x = tn.narrow(tn.narrow(x, 2, 0, h * b), 3, 0, w * b)  # says that they divide, which spares divisions
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return tn.reshape(tn.transpose(tn.reshape(x, [n, c, h, b, w, b]), order), [n, c * b * b, h, w])


@op("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen, lengths = tn.normal_axes(range(x.rank) if axes is None else axes, x.rank), shape.sizes()
    if len(lengths) != len(chosen):
        raise OperandError(f"there are {len(lengths)} lengths for {len(chosen)} axes")
    widths: list[tuple[dims.Size, dims.Size]] = [(0, 0)] * x.rank
    for axis, length in zip(chosen, lengths):
        growth = length - x.shape[axis]
        before = dims.maximum(growth, 0) // 2 - dims.maximum(-growth, 0) // 2
        widths[axis] = before, growth - before
    return tn.pad(x, widths)


@op("ReverseSequence", since=10)
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    choice("time_axis", time_axis, 0, 1)
    choice("batch_axis", batch_axis, 1 - time_axis)
    fits = x.rank >= 2 and sequence_lens.rank == 1 and dims.eq(sequence_lens.size, x.shape[batch_axis])
    tn.require(fits, "lengths of shape {} do not fit an input of shape {}", sequence_lens.shape, x.shape)
    steps = x.shape[time_axis]
    tn.require_all((sequence_lens >= 0) & (sequence_lens <= steps), "a sequence length is out of range")
    lengths = tn.along(tn.reshape(sequence_lens, [x.shape[batch_axis]]), batch_axis, 2)
    times = tn.along(tn.iota(steps), time_axis, 2)
    return tn.gather(x, tn.element_indices(tn.where(times < lengths, lengths - 1 - times, times), time_axis))
