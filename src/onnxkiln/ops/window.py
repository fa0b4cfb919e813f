"""The attributes that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from onnxkiln import dims
from onnxkiln import tensor as tn
from onnxkiln.base import limits
from onnxkiln.dims import Size
from onnxkiln.errors import ModelError, OperandError
from onnxkiln.ops.registry import choice
from onnxkiln.tensor import Tensor


@dataclass(frozen=True)
class Window:
    taps: Sequence[Size]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]
    auto_pad: str

    @classmethod
    def over(
        cls,
        x: Tensor,
        taps: Sequence[Size],
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Sequence[int],
        auto_pad: str,
    ) -> Self:
        """Check the attributes against `x`, [batch, channels, *lengths], and fill in their defaults."""
        rank = len(taps)
        if rank < 1 or x.rank != rank + 2:
            raise OperandError(f"a window with {rank} axes does not fit an input of shape {list(x.shape)}")
        choice("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
        if any(pads) and auto_pad not in ("NOTSET", ""):
            raise ModelError(f"pads {list(pads)} cannot be used together with auto_pad {auto_pad}")
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        for name, given, count, least in (
            ("strides", strides, rank, 1),
            ("dilations", dilations, rank, 1),
            ("pads", pads, 2 * rank, 0),
        ):
            if len(given) != count or min(given) < least:
                raise ModelError(f"{name} is {list(given)}; expected {count} numbers of at least {least}")
            if max(given) > limits.LONGEST_WINDOW_STEP:
                raise ModelError(f"{name} is {list(given)}; none may be over {limits.LONGEST_WINDOW_STEP}")
        return cls(taps, strides, dilations, list(zip(pads[:rank], pads[rank:])), auto_pad)

    @property
    def spans(self) -> list[Size]:
        return [(count - 1) * dilation + 1 for count, dilation in zip(self.taps, self.dilations)]

    def padding(self, lengths: Sequence[Size]) -> list[tuple[Size, Size]]:
        """(before, after) for each axis."""
        if not self.auto_pad.startswith("SAME"):
            return list(self.pads)
        widths = []
        for n, stride, span in zip(lengths, self.strides, self.spans):
            total = dims.maximum((dims.ceil_div(n, stride) - 1) * stride + span - n, 0)
            less, more = total // 2, total - total // 2
            widths.append((less, more) if self.auto_pad == "SAME_UPPER" else (more, less))
        return widths

    def places(self, axis: int, counts: Sequence[Size]) -> Tensor:
        """Where each tap of each window lies on one padded axis. It broadcasts to [*taps, *counts]."""
        rank = len(self.taps)
        taps = tn.along(tn.iota(self.taps[axis]) * self.dilations[axis], axis, 2 * rank)
        return taps + tn.along(tn.iota(counts[axis]) * self.strides[axis], rank + axis, 2 * rank)
