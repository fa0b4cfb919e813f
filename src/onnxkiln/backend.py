"""ONNX's standard backend interface. Keywords such as `engine` go on to `InferenceSession`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError, OnnxkilnError, UnsupportedError
from onnxkiln.frontend.source import Model
from onnxkiln.ops.registry import REVIEWED_OPSETS
from onnxkiln.ort.options import SessionOptions
from onnxkiln.session import InferenceSession

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [port.name for port in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [port.name for port in session.get_outputs()])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs go by name or in order. The outputs can be indexed by either."""
        return self._outputs(*self._session.run(None, _named(inputs, self._inputs)))


def _named(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"found {len(values)} inputs; expected {len(names)}: {list(names)}")
    return dict(zip(names, values))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: Model, device: str = "CPU", **_: Any) -> bool:
    """Whether the model can be read, and all its operators are known."""
    try:
        prepare(model, device, engine="numpy")
    except OnnxkilnError:
        return False
    return True


def prepare(
    model: Model,
    device: str = "CPU",
    *,
    engine: str = "auto",
    sess_options: SessionOptions | None = None,
    **_: Any,  # ONNX's test runner passes its tolerances here
) -> BackendRep:
    if not supports_device(device):
        raise UnsupportedError(f"the device is {device!r}; onnxkiln runs on 'CPU'")
    return _Prepared(InferenceSession(model, sess_options, engine=engine))


def run_model(model: Model, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    engine: str = "numpy",
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on tensors, at the newest opset of its domain unless `opset_version` says otherwise."""
    given = _named(inputs, [name for name in node.input if name])
    feeds = {name: _tensor(name, value) for name, value in given.items()}
    helper = onnx.helper
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = REVIEWED_OPSETS | {"": min(REVIEWED_OPSETS[""], onnx.defs.onnx_opset_version())}
    domain = "" if node.domain == "ai.onnx" else node.domain
    opsets[domain] = opset_version or opsets.get(domain, 1)
    model = helper.make_model(
        helper.make_graph([node], "node", ports, outputs),
        opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
    )
    return run_model(model, feeds, device, engine=engine, **options)


def _tensor(name: str, value: Any) -> Array:
    """No type is declared for it, so it must have one that ONNX knows."""
    try:
        array = np.asarray(value)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"the input '{name}' cannot be read as a tensor: {error}") from error
    return array
