"""The parts of onnxruntime's interface that are the same for every model, since there is only the CPU."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Port
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.ort.binding import IOBinding, OrtValue

_PROVIDER = "CPUExecutionProvider"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output."""

    name: str
    type: str | None
    """ONNX's spelling, such as `tensor(float)`."""
    shape: list[int | str | None]

    @classmethod
    def _of(cls, port: Port) -> Self:
        axes = zip_longest(port.shape or (), port.dim_params)
        shape = [(name or None) if length is None else length for length, name in axes]
        return cls(port.name, None if port.type is None else dtypes.describe(port.type), shape)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    return [_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """onnxkiln logs nothing."""


def disable_telemetry_events() -> None:
    """onnxkiln sends nothing anywhere."""


def check_providers(providers: Any, may_fall_back: bool) -> None:
    """Warn the caller's caller of any but the CPU's. Each is a name, or a name and its options."""
    listed = [providers] if isinstance(providers, str) else providers or []
    if isinstance(listed, Iterable):
        listed = [each[0] if isinstance(each, tuple | list) and each else each for each in listed]
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise InputError(f"providers is {providers!r:.200}; expected names, or pairs of a name and options")
    if missing := [name for name in listed if name != _PROVIDER]:
        fact = f"onnxkiln has only the {_PROVIDER}, and no {' or '.join(missing)}"
        if not may_fall_back and _PROVIDER not in listed:
            raise UnsupportedError(f"{fact}; falling back on the CPU is disabled")
        warnings.warn(f"{fact}; the model runs on the CPU", stacklevel=3)


class SessionBase:
    """onnxruntime's other ways to call `run`, and its questions about providers."""

    _may_fall_back = True

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        raise NotImplementedError

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding._run(self, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: Any = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on a new thread, and call `callback(outputs, user_data, error)` there. No error is ""."""

        def run() -> None:
            try:
                outputs, message = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        threading.Thread(target=run).start()

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        check_providers(providers, self._may_fall_back)

    def enable_fallback(self) -> None:
        """Let `set_providers` fall back on the CPU, with a warning. This is the default."""
        self._may_fall_back = True

    def disable_fallback(self) -> None:
        """Have `set_providers` refuse a list without the CPU. To rule NumPy out, use `engine="native"`."""
        self._may_fall_back = False
