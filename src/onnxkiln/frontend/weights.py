"""Weights that come from memory, in place of a model's own or of its external files."""

import hashlib
from collections.abc import Iterator, Mapping
from os.path import normpath

import onnx

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError
from onnxkiln.frontend import reader
from onnxkiln.frontend.protos import nodes_in, subgraphs
from onnxkiln.frontend.types import element_type


def initializers(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Those of subgraphs too. As in onnxruntime, a Constant node's tensor is one."""
    yield from ((tensor.name, tensor) for tensor in model.graph.initializer)
    for node in nodes_in(model.graph):
        yield from ((tensor.name, tensor) for graph in subgraphs(node) for tensor in graph.initializer)
        if node.op_type == "Constant":
            yield from zip(node.output, (a.t for a in node.attribute if a.name == "value"))


def detach_replacements(model: onnx.ModelProto, arrays: Mapping[str, Array]) -> dict[str, bytes]:
    """Give initializers these values as external files, which are returned: a model holds at most 2 GB."""
    files, replaced = {}, [(name, tensor) for name, tensor in initializers(model) if name in arrays]
    for name in arrays.keys() - {name for name, _ in replaced}:
        raise InputError(f"sess_options has a value for '{name}', but the model has no such initializer")
    for name, tensor in replaced:
        array, dtype = arrays[name], element_type(tensor.data_type)
        if (array.dtype, array.shape) != (dtype, tuple(tensor.dims)):
            raise InputError(
                f"sess_options has {array.dtype} {list(array.shape)} for the initializer '{name}';"
                f" expected {dtype} {list(tensor.dims)}"
            )
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        if data := tensor.raw_data:
            files[location := hashlib.sha256(data).hexdigest()] = data
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=location)
    return files


def by_location(model: onnx.ModelProto, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files under the names that the model has for them."""
    locations, given = reader.external_files(model), {normpath(name): data for name, data in files.items()}
    for name in given.keys() - set(map(normpath, locations)):
        raise InputError(
            f"sess_options has the file {name!r}, but the model's external files are {locations}"
        )
    return {location: given[normpath(location)] for location in locations if normpath(location) in given}
