"""A tile loop as one kernel. Each task runs its kernels on a share of the tiles, in scratch of its own."""

from onnxkiln import dims
from onnxkiln.compiler.buffers import Buffer
from onnxkiln.compiler.c.definitions import Call, Caller, Definitions
from onnxkiln.compiler.c.function import Function
from onnxkiln.compiler.indices import Local
from onnxkiln.compiler.kernels import Cost, Pointer
from onnxkiln.compiler.program import CONTEXT, THREADS, Launch, TileLoop, buffers_of
from onnxkiln.dims import Size, Symbol


def tile_loop_call(loop: TileLoop, definitions: Definitions) -> Call:
    calls = [definitions.call_for(step) for step in loop.body if isinstance(step, Launch)]
    buffers = [CONTEXT, *dict.fromkeys(buffers_of(loop))]
    function = Function(buffers, buffers)
    out, count = function.out, dims.product(loop.counts.values())
    # A few tiles would divide unevenly. One task then takes them all, and each kernel shares its own work.
    tasks = dims.select(dims.ge(count, 2 * THREADS.dim), THREADS.dim, dims.minimum(count, 1))
    worker = Local("worker", tasks)
    counters = {counter: Local(f"tile{i}", n) for i, (counter, n) in enumerate(loop.counts.items())}
    names: dict[Symbol, Size] = {counter: local.dim for counter, local in counters.items()}
    names |= {length: Local(f"length{i}", 2**62).dim for i, length in enumerate(loop.lengths)}

    def size(value: Size) -> str:
        return function.size(dims.substitute(value, names))

    def pointer(arg: Pointer) -> str:
        name, offset = function.pointer(arg.buffer), arg.offset + worker.dim * loop.scratch.get(arg.buffer, 0)
        return name if offset == 0 else f"kiln_offset({name}, {size(offset * arg.buffer.dtype.itemsize)})"

    def elements(buffer: Buffer) -> Size:
        return loop.scratch.get(buffer, buffer.count if buffer.kind == "weight" else buffer.count // count)

    caller = Caller(
        out, "inner", pointer, size, "worker ? 0 : tasks", elements
    )  # one thread is timed for all
    out.line(f"kiln_context *context = (void *){function.pointer(CONTEXT)};")
    out.line(f"kiln_arg inner[{max((len(call.args) for call in calls), default=1)}];")
    out.line(f"const int64_t count = {size(count)}, tasks = {size(tasks)};")
    with (
        out.loop(worker.name, "first", "last"),
        out.loop("task", "count * worker / tasks", "count * (worker + 1) / tasks"),
    ):
        function.decode_task(list(counters.values()))
        for length, value in loop.lengths.items():
            out.line(f"const int64_t {size(length.dim)} = {size(value)};")
        for call in calls:
            definitions.print_call(call, caller)
    summary = ", then ".join(call.function for call in calls)
    name = definitions.define_kernel("tiles", function.body, loop.origins, summary)
    cycles = count * dims.total(loop.largest(call.cost.cycles) for call in calls)
    return Call(name, (*map(Pointer, buffers), *function.sizes), Cost(tasks, cycles, 0), loop.origins)
