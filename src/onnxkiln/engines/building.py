"""From a primitive graph to a library that is ready to load."""

from collections.abc import Sequence

from onnxkiln import dtypes, limits
from onnxkiln.cgen.module import Module
from onnxkiln.compiler.schedule import compile_block
from onnxkiln.engines.tracing import MOST_AXES, needs_host
from onnxkiln.errors import UnsupportedError
from onnxkiln.jit.library import Library, Socket, aligned_bytes, compiled
from onnxkiln.prims.graph import Block
from onnxkiln.source import Audience
from onnxkiln.target import this_machine


def is_wholly_native(block: Block) -> bool:
    ports = (*block.params, *block.results)
    return all(dtypes.is_numeric(value.dtype) for value in ports) and not any(map(needs_host, block.nodes))


def build(
    block: Block, names: Sequence[str] = (), audience: Audience = "process", module: Module | None = None
) -> Library:
    """With the inputs' names, the library also takes a dictionary of feeds."""
    if any(len(value.shape) > MOST_AXES for value in (*block.params, *block.results)):
        raise UnsupportedError(f"an input or output has more than {MOST_AXES} axes")
    module = module or Module(this_machine())
    with limits.compiler_depth():
        module.add("model", compile_block(block, this_machine()))
    file, weights = compiled(*module.units(), audience=audience), aligned_bytes(module.weights_size)
    module.copy_weights(weights.data)
    named = zip(names or [""] * len(block.params), block.params)
    inputs = [Socket(name, x.dtype, len(x.shape)) for name, x in named]
    return Library(file, weights, inputs, [Socket("", y.dtype, len(y.shape)) for y in block.results])
