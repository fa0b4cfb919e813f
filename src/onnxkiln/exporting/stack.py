"""A bound on the stack that an export takes on a microcontroller, from the compiler's frames and calls."""

import re
from collections.abc import Mapping
from graphlib import TopologicalSorter

from onnxkiln.compiler.tracing import MOST_AXES
from onnxkiln.exporting import folders, libraries
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.programs import Programs
from onnxkiln.runtime.jit import toolchain

_LIBRARY_BYTES = 160
"""For the firmware's `memcpy`, and its routines for floats and 64-bit division."""
_MATHEMATICS_BYTES = 1024
"""Reducing a large angle takes tables on the stack."""
_ALIGNMENT = 64

_FUNCTION = re.compile(r"^\t\.type\t(\S+),%function$(.*?)^\.Lfunc_end", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"^\tb[a-z.]*\t([A-Za-z_][\w.]*)", re.MULTILINE)
_CALL_BY_POINTER = re.compile(r"^\tbl?x[a-z]*\tr\d", re.MULTILINE)
_REALIGNS = re.compile(r"^\tmov\tsp, r\d", re.MULTILINE)
_TRIGONOMETRY = re.compile(r"(sin|cos|tan|sincos)f?")


def stack_bytes(choices: Choices, programs: Programs, sources: Mapping[str, bytes]) -> int:
    """For the code as `libraries.built` compiles it."""
    with folders.unpacked(choices.name, sources) as (folder, source):
        assembly, usage = folder / "assembly.s", folder / "frames.su"
        reporting = ["-fstack-usage", "-Xclang", "-stack-usage-file", "-Xclang", str(usage)]
        compiler = libraries.compiler_for(choices.platform)
        toolchain.run([*compiler, *reporting, "-S", source, "-o", assembly], str(folder))
        rows = (line.split("\t") for line in usage.read_text(errors="replace").splitlines())
        frames = {place.rpartition(":")[2]: int(size) for place, size, _ in rows}
        bodies = dict(_FUNCTION.findall(assembly.read_text(errors="replace")))
    calls = {name: set(_CALL.findall(body)) for name, body in bodies.items()}
    for name, body in bodies.items():
        frames[name] += _ALIGNMENT if _REALIGNS.search(body) else 0
        if name in calls[name]:
            calls[name].remove(name)
            frames[name] *= _most_nested(name, programs)
    return _deepest(frames, calls, {name for name, body in bodies.items() if _CALL_BY_POINTER.search(body)})


def _most_nested(function: str, programs: Programs) -> int:
    """The sort calls itself once, for the second half of a 64-bit key. Others do so for each axis."""
    if function == "kiln_order":
        return 2
    if function == "kiln_copy_elements" and programs.state:
        return 1 + max((len(x.shape) for x in programs.state.ports), default=0)
    return 1 + MOST_AXES


def _deepest(frames: Mapping[str, int], calls: Mapping[str, set[str]], indirect: set[str]) -> int:
    """Kernels are called by pointer, so the functions that lead to such a call are all taken to be on the
    stack together, above the deepest chain of the others."""
    callers: set[str] = set()
    depths: dict[str, int] = {}
    for name in TopologicalSorter(calls).static_order():
        if name not in calls:
            depths[name] = _MATHEMATICS_BYTES if _TRIGONOMETRY.fullmatch(name) else _LIBRARY_BYTES
        elif name in indirect or not calls[name].isdisjoint(callers):
            callers.add(name)
        else:
            depths[name] = frames[name] + max((depths[callee] for callee in calls[name]), default=0)
    return -(-(sum(frames[name] for name in callers) + max(depths.values(), default=0)) // 8) * 8
