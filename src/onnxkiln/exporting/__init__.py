"""A model as standalone C and C++. The compiler is imported only when it is needed."""

import os
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from onnxkiln.base import limits
from onnxkiln.frontend.source import Model, Source, read_graph


def export(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    to: str = "c",
    name: str | None = None,
    harness: bool = False,
    dims: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    carry: Mapping[str, str] | Literal[True] | None = None,
    along: Mapping[str, int] | None = None,
    initial: Mapping[str, Any] | None = None,
    capacity: int | None = None,
    block: int | None = None,
    target: str | None = None,
    library: str | None = None,
    single_header: bool = False,
    weights: str = "auto",
    threads: int = 1,
    verify: bool | Mapping[str, Any] = False,
    tolerance: float | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
) -> list[Path]:
    """Write `NAME.h`, `NAME.c`, `NAME.hpp` and, for large weights, `NAME.weights`. Returns their paths.

    The folder also gets a `CMakeLists.txt`, which builds every export in it. What cannot be exported raises
    `UnsupportedError`. After any failure nothing is written.

    - `to="python"` writes `NAME.py` and `NAME.npz` instead: the model as code to read and step through.
    - `to="wheel"` writes a wheel that needs only NumPy, and `to="wasm"` `NAME.wasm` with an ES module.
    - `name` is a C identifier; by default it comes from the model's file name, or is `model`.
    - `harness` adds `NAME_main.c`, a program that reads and writes `.npy` files.
    - `dims` fixes lengths, by a dimension's name or as `INPUT:AXIS`. `constants` fixes whole inputs.
    - `carry`, `along` and `initial` keep state between runs, as in `InferenceSession.stream`; `carry=True`
      pairs the usual names. `capacity` is the most steps in a value that grows or in a block, and gives the
      state a fixed size. `block` is the length of every block.
    - `target` tunes for a kind of CPU, such as `avx512`, or a platform, such as `aarch64-linux-gnu`.
    - `library`, `static` or `shared`, also compiles the code for that target.
    - `single_header` puts the three source files into `NAME.h`.
    - `weights` is `embedded`, `file`, or `auto` to decide by their size.
    - `threads` above 1 lets each run use so many, through pthreads.
    - `verify`, True or some feeds, builds the export and compares it with the NumPy engine. An error above
      `tolerance`, 0.001 by default, times an output's largest value raises `VerificationError`.
    - `example_inputs` and `dynamic_shapes` are for a `torch.nn.Module`, as in `InferenceSession`.
    """
    from onnxkiln.exporting import files, folders, libraries, names, programs, state, verification
    from onnxkiln.exporting.choices import PACKAGES, Choices
    from onnxkiln.exporting.platforms import Platform
    from onnxkiln.frontend.fixing import with_constants, with_lengths

    source = Source.of(model, example_inputs, dynamic_shapes)
    name = names.for_file(source.path) if name is None else names.checked(name)
    choices = Choices(name, Platform.named(target), harness, single_header, library, weights, threads)
    check = verification.Check.of(verify, tolerance)
    declared = read_graph(source)
    graph = with_constants(with_lengths(declared, dims or {}), constants or {})
    pairs, axes = state.request_for(declared, graph, carry, along)
    initial = {} if initial is None else initial
    choices = replace(choices, carry=pairs, along=axes, initial=initial, capacity=capacity, block=block)
    if to in PACKAGES:
        contents = import_module(f"{__name__}.{to}").render(graph, choices, check)
        return folders.write(Path(folder), contents, cmake=False)
    if to != "c":
        from onnxkiln.exporting import python

        choices.check_for(to, verifies=check is not None)
        return folders.write(Path(folder), python.render(name, graph), cmake=False)
    with limits.compiler_depth():
        compiled = programs.compile_export(graph, choices, choices.platform.target)
        contents = files.render(choices, compiled)
    if check is not None:
        check.run(graph, compiled, name, contents)
    if library is not None:
        contents |= libraries.built(choices, contents)
    paths = folders.write(Path(folder), contents, cmake=not single_header)
    names.warn_of_hiding(name)
    libraries.warn_of_stale(Path(folder), name, contents)
    return paths
