"""The scheduling pass: find the distinct kernels, and choose a schedule for each from the target."""

from dataclasses import replace

from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.expr import Apply, Element, Expr, Reduction
from onnxkiln.compiler.kernel.gemms import schedule_gemm
from onnxkiln.compiler.kernel.nests import schedule_nest
from onnxkiln.compiler.kernel.outlining import outline
from onnxkiln.compiler.kernel.transposes import schedule_transpose
from onnxkiln.compiler.kernels import Gemm, Kernel, Nest
from onnxkiln.compiler.program import Launch, Program, Step, buffers_written_by, map_steps
from onnxkiln.compiler.target import Target

_WORDS_IN_A_NAME = 4


def schedule_kernels(program: Program, target: Target) -> Program:
    kernels: dict[Nest | Gemm, Kernel] = {}

    def launch(step: Step) -> Step:
        if not isinstance(step, Nest | Gemm):
            return step
        work, arguments = outline(step)
        if (kernel := kernels.get(work)) is None:
            kernel = kernels[work] = _schedule(work, tuple(arguments), target)
        return Launch(kernel, tuple(arguments.values()), step.origins)

    return replace(program, steps=map_steps(program.steps, launch))


def _schedule(work: Nest | Gemm, parameters: tuple[Buffer, ...], target: Target) -> Kernel:
    written, words = frozenset(buffers_written_by(work)), _words_for(work.body)
    if isinstance(work, Gemm):
        return Kernel("_".join(["gemm", *words]), parameters, written, *schedule_gemm(work, target))
    if not target.is_microcontroller and (transposing := schedule_transpose(work)):
        return Kernel("transpose", parameters, written, *transposing)
    return Kernel("_".join(words) or "copy", parameters, written, *schedule_nest(work, target))


def _words_for(body: Expr) -> list[str]:
    """The first few operations, for a name."""
    words = []
    for expr in body.walk():
        if isinstance(expr, Apply | Reduction):
            words.append(expr.op if isinstance(expr, Apply) else f"reduce_{expr.op}")
        elif isinstance(expr, Element) and expr.args:
            words.append("gather")
    return list(dict.fromkeys(reversed(words)))[:_WORDS_IN_A_NAME]
