"""Compile a function of tensors, for operations that no ONNX operator exposes alone."""

from concurrent.futures import ThreadPoolExecutor

from onnxkiln import tensor as tn
from onnxkiln.ir.graph import Value
from onnxkiln.runtime.building import Builder
from onnxkiln.runtime.jit.weights import WeightStore
from onnxkiln.tensor.trace import Trace


def compile_function(function, *examples):
    """`function` gives tensors by name. The result takes arrays like the examples, and gives arrays."""
    with Trace().region() as region:
        region.params = [Value(array.dtype, array.shape) for array in examples]
        results = function(*map(tn.Tensor, region.params))
        region.results = [y.value for y in results.values()]
    with ThreadPoolExecutor(1) as compiler:
        library = Builder(weights := WeightStore(), "process").start_library(region, compiler)()
    run = library.bind(weights, 1, 2**40)
    return lambda *arrays: dict(zip(results, run(list(arrays)), strict=True))
