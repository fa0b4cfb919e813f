"""The part of the header that differs from model to model."""

import math
from collections.abc import Iterator

from onnxkiln import dims
from onnxkiln.base import dtypes
from onnxkiln.compiler.c.writer import c_type, comment, integer, string
from onnxkiln.compiler.plan import memory
from onnxkiln.compiler.program import THREADS
from onnxkiln.exporting.programs import ExportedPort, Programs
from onnxkiln.exporting.state_tables import state_size


def arguments(name: str, programs: Programs) -> Iterator[str]:
    carried = programs.state.ports if programs.state else []
    for side, ports in (("input", programs.inputs), ("output", programs.outputs), ("state", carried)):
        for position, x in enumerate(ports):
            shape = ", ".join("any" if length is None else str(length) for length in x.shape)
            place = f"state {position}" if side == "state" else f"{side}s[{position}]"
            yield comment(f"{place} '{x.name}': {_kind(x)} [{shape}]")
            yield from _macros(f"{name}_{side.upper()}_{position}", x)


def _kind(x: ExportedPort) -> str:
    kind = c_type(x.type)
    if x.is_text:
        return f"{kind} (the index of a string)"
    if x.type == dtypes.BOOL:
        return f"{kind} (0 or 1)"
    return f"{kind} (the bits of one {dtypes.NAMES[x.type]} each)" if dtypes.is_narrow(x.type) else kind


def _macros(prefix: str, x: ExportedPort) -> Iterator[str]:
    lengths = [length for length in x.shape if isinstance(length, int)]
    if len(lengths) == len(x.shape):
        yield f"#define {prefix}_SHAPE {{{', '.join(map(str, lengths or [0]))}}}"
        yield f"#define {prefix}_SIZE {math.prod(lengths)}"
    if x.labels is not None:
        labels = (string(label) if isinstance(label, str) else integer(label) for label in x.labels)
        yield f"#define {prefix}_LABELS {{{', '.join(labels)}}} /* of its columns */"


def workspace(name: str, programs: Programs, threads: int) -> str:
    """Where the inputs' shapes are fixed, or a capacity limits them, so is the workspace's size."""
    nbytes = dims.substitute(memory.arena_size(programs.first), {THREADS: threads}) + memory.ALIGNMENT
    if programs.state and programs.state.bounds:
        most, meaning = (
            programs.state.bounds.largest(nbytes),
            f"The most that {name}_plan gives for usual inputs.",
        )
    else:
        most = nbytes if isinstance(nbytes, int) and not programs.has_free_axes else None
        meaning = f"What {name}_plan always gives."
    return "" if most is None else f"\n{comment(meaning)}\n#define {name}_WORKSPACE_SIZE {most}\n"


def state(name: str, programs: Programs) -> str:
    if (nbytes := state_size(programs)) is None:
        return ""
    meaning = "The bytes that context->state needs, if it is set."
    return f"\n/* {meaning} */\n#define {name}_STATE_SIZE {nbytes}\n"


def stack(name: str, nbytes: int | None) -> str:
    if nbytes is None:
        return ""
    meaning = "The most stack that a call takes in the library that onnxkiln builds. Other builds differ."
    return f"\n/* {meaning} */\n#define {name}_STACK_SIZE {nbytes}\n"
