"""A bound on the stack that an export takes on a microcontroller, from the compiler's frames and calls."""

import re
from collections.abc import Mapping
from graphlib import TopologicalSorter

from onnxkiln.exporting import folders, libraries
from onnxkiln.exporting.choices import Choices
from onnxkiln.runtime.jit import toolchain

_LIBRARY_BYTES = 160
"""For the firmware's `memcpy`, and its routines for floats and 64-bit division."""
_MATHEMATICS_BYTES = 1024
"""Reducing a large angle takes tables on the stack."""
_ALIGNMENT = 64
_ROUNDS = {"kiln_order": 2}
"""The sort calls itself once, for the second half of a 64-bit key."""

_FUNCTION = re.compile(r"^\t\.type\t(\S+),%function$(.*?)^\.Lfunc_end", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"^\tb[a-z.]*\t([A-Za-z_][\w.]*)", re.MULTILINE)
_CALL_BY_POINTER = re.compile(r"^\tbl?x[a-z]*\tr\d", re.MULTILINE)
_REALIGNS = re.compile(r"^\tmov\tsp, r\d", re.MULTILINE)
_TRIGONOMETRY = re.compile(r"(sin|cos|tan|sincos)f?")


def stack_bytes(choices: Choices, sources: Mapping[str, bytes]) -> int:
    """For the code as `libraries.built` compiles it."""
    with folders.unpacked(choices.name, sources) as (folder, source):
        assembly, usage = folder / "assembly.s", folder / "frames.su"
        reporting = ["-fstack-usage", "-Xclang", "-stack-usage-file", "-Xclang", str(usage)]
        compiler = libraries.compiler_for(choices.platform)
        toolchain.run([*compiler, *reporting, "-S", source, "-o", assembly], str(folder))
        rows = (line.split("\t") for line in usage.read_text(errors="replace").splitlines())
        frames = {place.rpartition(":")[2]: int(size) for place, size, _ in rows}
        return _deepest(frames, dict(_FUNCTION.findall(assembly.read_text(errors="replace"))))


def _deepest(frames: Mapping[str, int], bodies: Mapping[str, str]) -> int:
    """Kernels are called by pointer, so the functions that lead to such a call are all taken to be on the
    stack together, above the deepest chain of the others. Any recursion but the sort's is a `CycleError`."""
    calls = {name: set(_CALL.findall(body)) - ({name} & {*_ROUNDS}) for name, body in bodies.items()}
    callers: dict[str, int] = {}
    depths: dict[str, int] = {}
    for name in TopologicalSorter(calls).static_order():
        if name not in bodies:
            depths[name] = _MATHEMATICS_BYTES if _TRIGONOMETRY.fullmatch(name) else _LIBRARY_BYTES
            continue
        frame = _ROUNDS.get(name, 1) * frames[name] + (_ALIGNMENT if _REALIGNS.search(bodies[name]) else 0)
        if _CALL_BY_POINTER.search(bodies[name]) or not calls[name].isdisjoint(callers):
            callers[name] = frame
        else:
            depths[name] = frame + max((depths[callee] for callee in calls[name]), default=0)
    return -(-(sum(callers.values()) + max(depths.values(), default=0)) // 8) * 8
