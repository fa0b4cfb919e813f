"""Settings for a session."""

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxkiln.errors import InputError

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """onnxruntime's options. All but the first tune machinery that onnxkiln lacks, and change nothing."""

    intra_op_num_threads: int = 0
    """The most threads that one run uses; 0 for one on each core that the process may use."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: Any = 0
    execution_order: Any = 0
    graph_optimization_level: Any = 99
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True


def warn_of_ignored(options: SessionOptions | None) -> None:
    """Most options only tune, but with these the user waits for a file."""
    for name in ("enable_profiling", "optimized_model_filepath"):
        if getattr(options, name, None):
            warnings.warn(f"sess_options.{name} has no effect: onnxkiln writes no such file", stacklevel=3)


def thread_count(options: SessionOptions | None) -> int:
    count = getattr(options or SessionOptions(), "intra_op_num_threads", None)
    if not isinstance(count, int) or not 0 <= count <= 1024:
        raise InputError(
            f"sess_options.intra_op_num_threads is {count!r}; expected an integer from 0 to 1024"
        )
    return count or usable_cores()


def usable_cores() -> int:
    """Those that the process may run on, and no more than its container's quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2 and 1
        with suppress(OSError, ValueError):  # no such file, or the quota is "max"
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            return min(cores, -(-quota // period)) if quota > 0 else cores
    return cores
