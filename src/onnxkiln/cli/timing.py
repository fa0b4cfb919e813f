"""Measurements for `onnxkiln bench`."""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

_TURNS = 5
_SETTLE_SECONDS = 0.03  # lets the other engine's spinning threads go to sleep


def table(runs: Mapping[str, Callable[[], object]], seconds: float) -> Iterator[str]:
    """The engines take turns, so that drift in the machine's speed hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_TURNS):
        for name, run in runs.items():
            time.sleep(_SETTLE_SECONDS)
            run()
            end = (now := time.perf_counter()) + seconds / _TURNS
            while now <= end:
                start = time.perf_counter()
                run()
                times[name].append((now := time.perf_counter()) - start)
    ours = np.median(next(iter(times.values())))
    yield f"{'':12}" + "".join(f"{h:>13}" for h in ("p50, us", "p90, us", "p99, us", "runs/s", "p50 / ours"))
    for name, sample in times.items():
        numbers = [*np.percentile(sample, [50, 90, 99]) * 1e6, 1 / np.mean(sample)]
        yield f"{name:12}" + "".join(f"{n:13,.1f}" for n in numbers) + f"{np.median(sample) / ours:13.2f}"
