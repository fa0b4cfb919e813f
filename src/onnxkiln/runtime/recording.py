"""A session's runs as a trace for Perfetto or chrome://tracing, which is written as they happen."""

import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from typing import Any, TextIO

from onnxkiln.errors import InputError
from onnxkiln.runtime.profiler import TimedRun


class Recorder:
    """Runs take turns, as a library has one set of timers. The file is finished on exit, if not before."""

    def __init__(self, prefix: str, timed_run: Callable[[Sequence[str], Sequence[str]], TimedRun]) -> None:
        self._timed_run, self._lock = cache(timed_run), threading.Lock()
        self._origin, self._process = time.perf_counter(), os.getpid()
        name = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        try:
            self._file = open(name, "x", encoding="ascii")  # noqa: SIM115 - it lives as long as this does
        except (OSError, ValueError) as error:
            raise InputError(f"cannot write a profile with the prefix {prefix!r}: {error}") from error
        self._finish = weakref.finalize(self, _finish, self._file, self._process)
        self._write("[", self._event("Session", "start_profiling", self._origin, 0))

    def run(self, outputs: tuple[str, ...], overridden: tuple[str, ...], inputs: Sequence[Any]) -> list[Any]:
        """Each kernel's time is measured, but not its start: they are laid end to end."""
        with self._lock:
            timed_run = self._timed_run(outputs, overridden)
            start = time.perf_counter()
            results, timings = timed_run(inputs)
            events = [self._event("Session", "model_run", start, time.perf_counter() - start)]
            for t in timings:
                details = {"nodes": t.nodes, "calls": t.calls, "flops": t.flops, "bytes": t.bytes}
                events.append(self._event("Node", t.name or t.nodes[0], start, t.seconds, **details))
                start += t.seconds
            self._write(",", *events)
        return results

    def close(self) -> str:
        """Gives the file's name."""
        with self._lock:
            self._finish()
        return str(self._file.name)

    def _event(self, category: str, name: str, start: float, seconds: float, **details: object) -> str:
        span = {"ph": "X", "ts": round((start - self._origin) * 1e6, 3), "dur": round(seconds * 1e6, 3)}
        place = {"pid": self._process, "tid": threading.get_native_id()}
        return json.dumps({"cat": category, "name": name, **span, **place, "args": details})

    def _write(self, before: str, *events: str) -> None:
        """A forked child leaves the file to its parent, so nothing may wait in a buffer that both have."""
        if not self._file.closed and os.getpid() == self._process:
            print(before, ",\n".join(events), sep="\n", end="", file=self._file, flush=True)


def _finish(file: TextIO, process: int) -> None:
    with file:
        if os.getpid() == process:
            file.write("\n]\n")
