"""A model at any stage of the compiler."""

from onnxkiln.compiler import target
from onnxkiln.compiler.pipeline import run_passes
from onnxkiln.compiler.printing import format_ir
from onnxkiln.compiler.program import all_steps
from onnxkiln.frontend.source import read_graph
from onnxkiln.runtime.plan import plan_execution


def traced(proto):
    return plan_execution(read_graph(proto)).whole.region


def after(name, proto, cpu=target.AVX2):
    return next(stage.ir for stage in run_passes(traced(proto), cpu) if stage.name == name)


def steps_after(name, proto, kind, cpu=target.AVX2):
    return [step for step in all_steps(after(name, proto, cpu).steps) if isinstance(step, kind)]


def printed(name, proto, cpu=target.AVX2):
    """Without the comments, which name the model's nodes."""
    lines = format_ir(after(name, proto, cpu)).splitlines()
    return "".join(f"{line.partition('  #')[0]}\n" for line in lines)
