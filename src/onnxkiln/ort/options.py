"""Settings for a session, and for a run."""

import copy
import os
import warnings
from collections.abc import Sequence, Sized
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from enum import IntEnum
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnxkiln.base import cgroups, cpu
from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError, UnsupportedError

Override: TypeAlias = tuple[str, str, int]
"""A field of ONNX's dimensions, the text to find there, and the length that those which are free then get."""

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """onnxruntime's options. Those that tune its optimiser, allocator and log have no effect."""

    intra_op_num_threads: int = 0
    """The most threads that one run uses; 0 for one on each core that the process may use."""
    memory_limit: int = 0
    """The most bytes that a run may allocate; 0 for all that the machine or the container has."""
    enable_profiling: bool = False
    """Record the session's runs in a file, until `end_profiling`."""
    profile_file_prefix: str = "onnxruntime_profile_"

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: Any = ExecutionMode.ORT_SEQUENTIAL
    execution_order: Any = ExecutionOrder.DEFAULT
    graph_optimization_level: Any = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _lengths: tuple[Override, ...] = field(default=(), repr=False)
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _initializers: tuple[tuple[str, Array], ...] = field(default=(), repr=False, compare=False)
    _files: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)

    def add_initializer(self, name: str, value: Any, /) -> None:
        """Use this `OrtValue` or array for the model's initializer. A session copies it when it opens."""
        self.add_external_initializers([name], [value])

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any], /) -> None:
        """The same for several. The files that the model names for them need not exist."""
        _check_new(names, self._initializers, values)
        self._initializers += tuple(zip(names, map(_array, names, values)))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        """Use the first so many bytes of each buffer for the model's external file of that name."""
        _check_new(names, self._files, buffers, lengths)
        try:
            contents = [bytes(memoryview(buffer))[:length] for buffer, length in zip(buffers, lengths)]
        except TypeError as error:
            raise InputError(f"expected buffers of bytes and their lengths: {error}") from error
        self._files += tuple(zip(names, contents))

    def add_free_dimension_override_by_name(self, name: str, length: int, /) -> None:
        """Compile for this length alone."""
        self._lengths += (_override("dim_param", name, length),)

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int, /) -> None:
        self._lengths += (_override("denotation", denotation, length),)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def register_custom_ops_library(self, path: str, /) -> None:
        raise UnsupportedError(
            f"the operators in {path} are written for onnxruntime; define them with onnxkiln.register_op"
        )

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle may be older than some of the fields."""
        for name, value in (asdict(SessionOptions()) | state[1]).items():
            setattr(self, name, value)


@dataclass(slots=True, kw_only=True)
class RunOptions:
    terminate: bool = False
    """Set it from another thread to end the runs that have these options, with a `TerminatedError`."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        """These tune machinery that onnxkiln lacks."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InputError(f"the options have no entry {key!r}")
    return entries[key]


def _override(kind: str, label: str, length: int) -> Override:
    if not isinstance(label, str) or not label or not isinstance(length, Integral) or not 0 <= length < 2**63:
        raise InputError(f"expected a dimension's name and a length, found {label!r} and {length!r}")
    return kind, label.lower() if kind == "denotation" else label, int(length)


def _check_new(names: Sequence[str], held: Sequence[tuple[str, object]], *columns: Sequence[object]) -> None:
    are_lists = not isinstance(names, str) and all(isinstance(each, Sized) for each in (names, *columns))
    if not are_lists or any(len(column) != len(names) for column in columns):
        raise InputError(f"expected a list of names and as many values, found the names {names!r:.200}")
    taken = {name for name, _ in held}
    for name in names:
        if name in taken:
            raise InputError(f"the options have a value for {name!r} already")
        taken.add(name)


def _array(name: str, value: Any) -> Array:
    array = value.numpy() if hasattr(value, "numpy") else value
    if not isinstance(array, np.ndarray):
        raise InputError(
            f"the value for {name!r} is a {type(value).__name__}; expected an OrtValue or an array"
        )
    return array.astype(object) if array.dtype.kind == "U" else array


def is_foreign(given: Any) -> bool:
    """Whether these are onnxruntime's own options."""
    return any(kind.__module__.startswith("onnxruntime.") for kind in type(given).__mro__)


def adopted(given: Any) -> SessionOptions:
    """A checked copy. Of onnxruntime's own options, it has what can be read without the model."""
    if isinstance(given, str):
        raise InputError(f"sess_options is {given!r}; expected SessionOptions. An engine is given as engine=")
    count = 0 if given is None else getattr(given, "intra_op_num_threads", None)
    if not isinstance(count, int) or not 0 <= count <= 1024:
        raise InputError(
            f"sess_options.intra_op_num_threads is {count!r}; expected an integer from 0 to 1024"
        )
    if not isinstance(limit := getattr(given, "memory_limit", 0), int) or not 0 <= limit < 2**62:
        raise InputError(f"sess_options.memory_limit is {limit!r}; expected a number of bytes, or 0")
    if getattr(given, "optimized_model_filepath", None):  # the user waits for a file
        message = "sess_options.optimized_model_filepath has no effect: onnxkiln writes no such file"
        warnings.warn(message, stacklevel=3)
    names = [each.name for each in fields(SessionOptions)]
    if all(hasattr(given, name) for name in names):  # each wheel has a class of its own
        return SessionOptions(**{name: copy.copy(getattr(given, name)) for name in names})
    options = SessionOptions(intra_op_num_threads=count)
    if is_foreign(given):
        options.enable_profiling = given.enable_profiling
        options.profile_file_prefix = given.profile_file_prefix
        for key in (DATA_FOLDER, NO_CPU_FALLBACK):
            with suppress(RuntimeError):  # it has no such entry
                options.add_session_config_entry(key, given.get_session_config_entry(key))
    return options


def data_folder(options: SessionOptions) -> Path | None:
    """Where the options say that the model's external data is."""
    return Path(folder).absolute() if (folder := options._entries.get(DATA_FOLDER)) else None


def allows_fallback(options: SessionOptions) -> bool:
    return options._entries.get(NO_CPU_FALLBACK) != "1"


def thread_count(options: SessionOptions | None) -> int:
    return (options and options.intra_op_num_threads) or usable_cores()


def memory_limit(options: SessionOptions) -> int:
    if options.memory_limit:
        return options.memory_limit
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**62
    return min([installed, *cgroups.memory_limits()])


def usable_cores() -> int:
    """Those that the process may run on, and no more than its control groups' quotas pay for."""
    return min([cpu.usable_cores(), *cgroups.core_limits()])
