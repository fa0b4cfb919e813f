"""The parts of onnxruntime's interface that are the same for every model, since there is only the CPU."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Port
from onnxkiln.ort.binding import IOBinding, OrtValue

_PROVIDER = "CPUExecutionProvider"


@dataclass(frozen=True)
class NodeArg:
    """An input or output as the model declares it."""

    name: str
    type: str | None
    """ONNX's spelling, such as `tensor(float)`."""
    shape: list[int | str | None]

    @classmethod
    def _of(cls, port: Port) -> Self:
        return cls(
            port.name, None if port.type is None else dtypes.describe(port.type), list(port.shape or ())
        )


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


class SessionBase:
    """onnxruntime's other ways to call `run`, and its questions about providers."""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        raise NotImplementedError

    def io_binding(self) -> IOBinding:
        return IOBinding()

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
        """Whatever is asked for, the CPU is what is available."""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on. To rule NumPy out, use `engine="native"`."""
