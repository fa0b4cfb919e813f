"""Where a run's time goes."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """One kernel call of the native engine, or one node of the NumPy engine, over a whole run."""

    name: str
    nodes: tuple[str, ...]
    calls: int
    """More than 1 inside a loop."""
    seconds: float
    flops: int | None = None
    """Exact for matrix products and convolutions as they are computed, and an estimate for the rest."""
    bytes: int | None = None
    """An estimate of the memory read and written."""


@dataclass(frozen=True)
class Profile:
    timings: tuple[Timing, ...]
    """In the order they run."""

    @property
    def seconds(self) -> float:
        return sum(timing.seconds for timing in self.timings)

    def __str__(self) -> str:
        """A table, slowest first."""
        total = self.seconds
        lines = [f"{'time, us':>11} {'share':>6} {'calls':>6} {'GFLOP/s':>8} {'GB/s':>6}  kernel and nodes"]
        for t in sorted(self.timings, key=lambda timing: -timing.seconds):
            flops, nbytes = (
                f"{n / t.seconds / 1e9:.1f}" if n and t.seconds else "" for n in (t.flops, t.bytes)
            )
            nodes = ", ".join(t.nodes[:2]) + (f" and {len(t.nodes) - 2} more" if len(t.nodes) > 2 else "")
            numbers = (
                f"{t.seconds * 1e6:11,.1f} {t.seconds / (total or 1):6.1%} {t.calls:6} {flops:>8} {nbytes:>6}"
            )
            lines.append(f"{numbers}  {': '.join(filter(None, [t.name, nodes]))}")
        return "\n".join([*lines, f"{total * 1e6:11,.1f} in all"])

    def chrome_trace(self) -> str:
        """JSON for Perfetto or chrome://tracing. The calls in a loop appear as one span."""
        events, start = [], 0.0
        for t in self.timings:
            details = {"nodes": t.nodes, "calls": t.calls, "flops": t.flops, "bytes": t.bytes}
            span = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": t.seconds * 1e6}
            events.append({"name": t.name or t.nodes[0], **span, "args": details})
            start += t.seconds * 1e6
        return json.dumps({"traceEvents": events})
