"""onnxruntime's optimiser, quantisers and float16 converter as functions from a `Network` to another.

`RECIPES` names their main options, and `made("transformer", "dynamic_int8")` gives the result of one.
"""

import copy
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from small_networks import NETWORKS


def _through_files(network, tool):
    with tempfile.TemporaryDirectory() as folder:
        source, target = (str(Path(folder, name)) for name in ("source.onnx", "target.onnx"))
        onnx.save(network.proto, source)
        tool(source, target)
        return replace(network, proto=onnx.load(target))


def optimised(network, level="EXTENDED"):
    def tool(source, target):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath = target
        onnxruntime.InferenceSession(source, options)

    return _through_files(network, tool)


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, network):
        self.samples = map(network.feeds, range(4))

    def get_next(self):
        return next(self.samples, None)


def static(network, form="QDQ", activations="QUInt8", weights="QInt8", **options):
    options |= {"activation_type": QuantType[activations], "weight_type": QuantType[weights]}
    options |= {"calibration_data_reader": _Samples(network), "quant_format": QuantFormat[form]}
    return _through_files(network, partial(quantization.quantize_static, **options))


def dynamic(network, weights="QInt8", **options):
    return _through_files(
        network, partial(quantization.quantize_dynamic, weight_type=QuantType[weights], **options)
    )


def nbits(network, form="QOperator", **options):
    quantizer = MatMulNBitsQuantizer(copy.deepcopy(network.proto), quant_format=QuantFormat[form], **options)
    quantizer.process()
    return replace(network, proto=quantizer.model.model)


def bnb4(network, kind, block_size):
    quantizer = MatMulBnb4Quantizer(
        copy.deepcopy(network.proto), getattr(MatMulBnb4Quantizer, kind), block_size
    )
    quantizer.process()
    quantizer.model.topological_sort()
    return replace(network, proto=quantizer.model.model)


def float16(network):
    """The inputs and outputs stay float32."""
    proto = convert_float_to_float16(copy.deepcopy(network.proto), keep_io_types=True)
    quantization.onnx_model.ONNXModel(proto).topological_sort()
    return replace(network, proto=proto)


_qoperator = partial(static, form="QOperator")
RECIPES = {
    "basic": partial(optimised, level="BASIC"),
    "extended": optimised,
    "all": partial(optimised, level="ALL"),
    "float16": float16,
    "qdq": static,
    "qdq_int8_per_channel": partial(static, activations="QInt8", per_channel=True),
    "qdq_uint8_reduced": partial(static, weights="QUInt8", reduce_range=True),
    "qdq_16_bits": partial(static, activations="QUInt16", weights="QInt16"),
    "qdq_4_bit_weights": partial(static, activations="QInt16", weights="QInt4", per_channel=True),
    "qdq_microsoft": partial(static, per_channel=True, extra_options={"UseQDQContribOps": True}),
    "qoperator": partial(_qoperator, extra_options={"ForceQuantizeNoInputCheck": True}),
    "qoperator_int8_per_channel": partial(_qoperator, activations="QInt8", per_channel=True),
    "qoperator_uint8_reduced": partial(_qoperator, weights="QUInt8", reduce_range=True),
    "dynamic_int8": dynamic,
    "dynamic_uint8": partial(dynamic, weights="QUInt8"),
    "dynamic_per_channel_reduced": partial(dynamic, per_channel=True, reduce_range=True),
    "nbits_4": partial(nbits, block_size=32, op_types_to_quantize=("MatMul", "Gather")),
    "nbits_4_symmetric": partial(
        nbits, block_size=16, is_symmetric=True, op_types_to_quantize=("MatMul", "Gather")
    ),
    "nbits_4_accuracy_4": partial(nbits, block_size=128, accuracy_level=4),
    "nbits_2": partial(nbits, bits=2, block_size=16),
    "nbits_8": partial(nbits, bits=8, block_size=64),
    "nbits_qdq": partial(nbits, form="QDQ", block_size=32),
    "nbits_qdq_symmetric": partial(nbits, form="QDQ", block_size=16, is_symmetric=True),
    "bnb4_fp4": partial(bnb4, kind="FP4", block_size=64),
    "bnb4_nf4": partial(bnb4, kind="NF4", block_size=16),
}


@cache
def made(name, recipe):
    """A recipe may be several, in order: "qdq+extended"."""
    earlier, _, last = recipe.rpartition("+")
    return RECIPES[last](made(name, earlier) if earlier else NETWORKS[name]())
