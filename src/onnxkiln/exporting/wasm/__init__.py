"""A model as WebAssembly: the C export, compiled, and an ES module that calls it."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from onnxkiln.base import limits
from onnxkiln.errors import InputError, UnsupportedError
from onnxkiln.exporting import files, folders
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.platforms import Platform
from onnxkiln.exporting.programs import compile_export
from onnxkiln.exporting.verification import Check
from onnxkiln.exporting.wasm import node, scripts
from onnxkiln.frontend.graph import Graph
from onnxkiln.runtime.jit import toolchain

_TRIPLE = "wasm32-wasi"
_STACK_BYTES = 1 << 20
_MOST_WEIGHT_BYTES = 2_000_000_000
"""JavaScript reads a file of less than 2 GiB at once."""


def render(graph: Graph, choices: Choices, check: Check | None) -> dict[str, bytes]:
    """Each file's name and contents."""
    _refuse_options_for_c(choices)
    choices, name = replace(choices, platform=Platform.named(_TRIPLE)), choices.name
    if check is not None:
        node.find()
    with limits.compiler_depth():
        programs = compile_export(graph, choices, choices.platform.target)
        sources = files.render(choices, programs)
    # Under its own name, so that it does not replace a C export's.
    weights = {f"{name}.wasm.weights": data for file, data in sources.items() if file == f"{name}.weights"}
    if (size := sum(map(len, weights.values()))) > _MOST_WEIGHT_BYTES:
        raise UnsupportedError(
            f"the weights take {size:,} bytes, and WebAssembly has room for {_MOST_WEIGHT_BYTES:,};"
            " quantise them"
        )
    mark = f"0x{hashlib.sha256(sources[f'{name}.h'] + sources[f'{name}.c']).hexdigest()[:15]}"
    contents = {f"{name}.wasm": _linked(choices, sources, mark)}
    contents |= scripts.render(name, programs, mark, has_weights=bool(weights)) | weights
    if check is not None:
        check.compare(graph, programs, partial(node.run, name, contents, programs))
    return contents


def _refuse_options_for_c(choices: Choices) -> None:
    refused = {
        "harness": choices.harness,
        "single header": choices.single_header,
        "library": choices.library is not None,
        "threads": choices.threads > 1,
        f"target but {_TRIPLE}": choices.platform not in (Platform.named(None), Platform.named(_TRIPLE)),
    }
    for option, is_given in refused.items():
        if is_given:
            raise InputError(f"an export to WebAssembly takes no {option}; that is for C")


def _linked(choices: Choices, sources: Mapping[str, bytes], mark: str) -> bytes:
    """Of WASI's C library it takes only the headers."""
    name, zig = choices.name, toolchain.zig()
    flags = [flag for flag in toolchain.FLAGS if flag != "-fPIC"]
    compiler = [zig, "cc", "-target", _TRIPLE, f"-mcpu={choices.platform.cpu}+bulk_memory", *flags, "-c"]
    linker = [
        zig,
        "wasm-ld",
        "--no-entry",
        "--strip-all",
        "--stack-first",
        "-z",
        f"stack-size={_STACK_BYTES}",
    ]
    with folders.unpacked(name, sources) as (folder, _):
        objects = []
        for template, own in (("exports.c", []), ("system.c", ["-fno-builtin"])):
            source = folder / f"kiln_{template}"
            source.write_text(scripts.filled(template, name=name, mark=mark))
            objects.append(source.with_suffix(".o"))
            toolchain.run([*compiler, *own, source, "-o", objects[-1]], str(folder))
        toolchain.run([*linker, *objects, "-o", made := folder / f"{name}.wasm"], str(folder))
        return made.read_bytes()
