"""A chain of kernels as one kernel. Each task runs it on a share of the blocks, in scratch of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxkiln import dims
from onnxkiln.cgen.function import Function, Rendered, Site
from onnxkiln.cgen.nests import decode_task
from onnxkiln.compiler.indices import Local
from onnxkiln.compiler.program import CONTEXT, THREADS, Blocks, Pointer
from onnxkiln.compiler.storage import Storage
from onnxkiln.dims import Size, Symbol

if TYPE_CHECKING:
    from onnxkiln.cgen.module import Module


def render(blocks: Blocks, module: Module) -> Rendered:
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
        offset = arg.offset + worker.dim * blocks.scratch.get(arg.storage, 0)
        return f"(void *)({function.pointer(arg.storage)}{f' + {size(offset)}' * (offset != 0)})"

    def elements(storage: Storage) -> Size:
        return blocks.scratch.get(
            storage, storage.count if storage.kind == "weight" else storage.count // count
        )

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
