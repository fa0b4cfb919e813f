"""What users are told about a program's use of narrow types."""

from onnxkiln.base.dtypes import INT8, UINT8, is_float
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.kernels import Gemm
from onnxkiln.compiler.program import Launch, Program, all_steps, buffers_of
from onnxkiln.tensor.trace import SMALL, identity_of

_CONVERSIONS = ("(QuantizeLinear)", "(DequantizeLinear)")


def integer_nodes(program: Program) -> tuple[str, ...]:
    """The products that multiply integers, and whatever goes from codes to codes with no float in memory."""
    found: list[str] = []
    for launch in _launches(program):
        types = {buffer.dtype for buffer in buffers_of(launch) if buffer.kind != "weight"}
        if not any(map(is_float, types)) and any(x.kind in "iu" and x.itemsize <= 2 for x in types):
            found += launch.origins
        elif isinstance(gemm := launch.kernel.work, Gemm) and gemm.a.buffer.dtype.kind in "iu":
            found += launch.origins[:1] if gemm.a.buffer.dtype.itemsize <= 2 else ()
    return tuple(label for label in dict.fromkeys(found) if not label.endswith(_CONVERSIONS))


def has_narrow_weights(program: Program) -> bool:
    weights = (x for launch in _launches(program) for x in buffers_of(launch) if x.kind == "weight")
    return any(_is_narrow(x) and int(x.count) > SMALL for x in weights)


def weight_bytes(program: Program) -> int:
    buffers = (x for step in all_steps(program.steps) for x in buffers_of(step))
    return sum({identity_of(x.constant): int(x.nbytes) for x in buffers if x.constant}.values())


def _is_narrow(buffer: Buffer) -> bool:
    return buffer.dtype in (INT8, UINT8) or buffer.dtype.itemsize == 2


def _launches(program: Program) -> list[Launch]:
    return [step for step in all_steps(program.steps) if isinstance(step, Launch)]
