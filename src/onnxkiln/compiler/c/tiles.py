"""A chain of kernels as one kernel. Each task runs it on a share of the blocks, in scratch of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c.function import Function, Rendered, Site
from onnxkiln.compiler.c.nests import decode_task
from onnxkiln.compiler.indices import Local
from onnxkiln.compiler.program import CONTEXT, THREADS, Pointer, TileLoop
from onnxkiln.dims import Size, Symbol

if TYPE_CHECKING:
    from onnxkiln.compiler.c.module import Module


def render(blocks: TileLoop, module: Module) -> Rendered:
    function, calls = Function(), [module.kernel(step) for step in blocks.body]
    out = function.out
    count = dims.product(blocks.counts.values())
    # A few blocks would divide unevenly. One task then takes them all, and each kernel shares its own work.
    tasks = dims.select(dims.ge(count, 2 * THREADS.dim), THREADS.dim, dims.minimum(count, 1))
    worker = Local("worker", tasks)
    counters = {counter: Local(f"block{i}", n) for i, (counter, n) in enumerate(blocks.counts.items())}
    names: dict[Symbol, Size] = {counter: local.dim for counter, local in counters.items()}
    names |= {length: Local(f"length{i}", 2**62).dim for i, length in enumerate(blocks.lengths)}

    def size(value: Size) -> str:
        return function.size(dims.substitute(value, names))

    def pointer(arg: Pointer) -> str:
        offset = arg.offset + worker.dim * blocks.scratch.get(arg.buffer, 0)
        return f"(void *)({function.pointer(arg.buffer)}{f' + {size(offset)}' * (offset != 0)})"

    def elements(buffer: Buffer) -> Size:
        return blocks.scratch.get(buffer, buffer.count if buffer.kind == "weight" else buffer.count // count)

    site = Site(pointer, size, "worker ? 0 : tasks", elements)  # the first thread is timed for all
    out.line(f"kiln_context *context = (void *){function.pointer(CONTEXT, writes=True)};")
    out.line(f"const int64_t count = {size(count)}, tasks = {size(tasks)};")
    with (
        out.loop(worker.name, "first", "last"),
        out.loop("task", "count * worker / tasks", "count * (worker + 1) / tasks"),
    ):
        decode_task(function, list(counters.values()))
        for length, value in blocks.lengths.items():
            out.line(f"const int64_t {size(length.dim)} = {size(value)};")
        for call in calls:
            out.line(module.call(call, site))
    cycles = count * sum(blocks.largest(call.cycles) for call in calls)
    return Rendered(function, "blocks", ", then ".join(call.function for call in calls), tasks, cycles, 0)
