"""From a primitive graph to a library that is ready to load."""

from collections.abc import Sequence

from onnxkiln.base import dtypes, limits
from onnxkiln.compiler.c.module import Module
from onnxkiln.compiler.plan.planner import compile_region
from onnxkiln.compiler.target import this_machine
from onnxkiln.compiler.tracing import MOST_AXES, needs_host
from onnxkiln.errors import UnsupportedError
from onnxkiln.frontend.source import Audience
from onnxkiln.ir.graph import Region
from onnxkiln.runtime.jit.library import Library, Socket, aligned_bytes, compiled


def is_wholly_native(region: Region) -> bool:
    ports = (*region.params, *region.results)
    return all(dtypes.is_numeric(value.dtype) for value in ports) and not any(map(needs_host, region.nodes))


def build(
    region: Region, names: Sequence[str] = (), audience: Audience = "process", module: Module | None = None
) -> Library:
    """With the inputs' names, the library also takes a dictionary of feeds."""
    if any(len(value.shape) > MOST_AXES for value in (*region.params, *region.results)):
        raise UnsupportedError(f"an input or output has more than {MOST_AXES} axes")
    module = module or Module(this_machine())
    with limits.compiler_depth():
        module.add("model", compile_region(region, this_machine()))
    file, weights = compiled(*module.units(), audience=audience), aligned_bytes(module.weights_size)
    module.copy_weights(weights.data)
    named = zip(names or [""] * len(region.params), region.params)
    inputs = [Socket(name, x.dtype, len(x.shape)) for name, x in named]
    return Library(file, weights, inputs, [Socket("", y.dtype, len(y.shape)) for y in region.results])
