"""Export a model for each CPU level. The C compiler works on one level while Python prepares the next."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace

from onnxkiln.base import dtypes, limits
from onnxkiln.compiler import summary
from onnxkiln.errors import UnsupportedError
from onnxkiln.exporting import files
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.programs import ExportedPort, Programs, compile_programs
from onnxkiln.exporting.state import ExportedStream
from onnxkiln.exporting.wheel import linking, modules
from onnxkiln.exporting.wheel.runtime.contents import (
    BRIDGE,
    NATIVE_FOLDER,
    RUN,
    STREAM,
    WEIGHTS_FILE,
    Argument,
    Contents,
    Export,
    Signature,
    Streamed,
)
from onnxkiln.exporting.wheel.runtime.weights import Layout
from onnxkiln.exporting.wheel.sharing import Store
from onnxkiln.exporting.wheel.systems import System
from onnxkiln.frontend.graph import Graph
from onnxkiln.inference.outputs import completed_outputs


@dataclass(frozen=True)
class Build:
    """One graph's export for one level."""

    programs: Programs
    sources: dict[str, bytes]
    weights: Layout
    library: Future[bytes]


@dataclass(frozen=True)
class Wheel:
    name: str
    system: System
    signature: Signature
    builds: dict[str, dict[str, Build]]
    """By level, the fastest first, and then by export."""
    bridge: Future[bytes]
    weights: bytes

    def files(self) -> dict[str, bytes]:
        """The package, by each file's path."""
        suffix = self.system.library_suffix
        levels, exports = tuple(self.builds), {name: self._export(name) for name in self.fastest}
        contents = Contents(self.signature, levels, suffix, exports)
        native = {BRIDGE + suffix: self.bridge.result(), WEIGHTS_FILE: self.weights}
        for level, builds in self.builds.items():
            native |= {f"{name}.{level}{suffix}": build.library.result() for name, build in builds.items()}
        folder = f"{self.name}/{NATIVE_FOLDER}"
        return modules.render(self.name, contents) | {f"{folder}/{name}": x for name, x in native.items()}

    @property
    def fastest(self) -> dict[str, Build]:
        return next(iter(self.builds.values()))

    def _export(self, name: str) -> Export:
        programs = self.fastest[name].programs
        inputs, outputs = (tuple(map(_argument, side)) for side in (programs.inputs, programs.outputs))
        weights = {level: builds[name].weights for level, builds in self.builds.items()}
        return Export(inputs, outputs, tuple(map(str, programs.strings)), weights)


def build(model: Graph, choices: Choices, system: System, compilers: Executor) -> Wheel:
    graphs, stream = {RUN: model}, None
    if choices.has_state:
        stream, graphs[STREAM] = _stream(model, choices)
    builder = _Builder(system, compilers)
    with limits.compiler_depth():
        builds = builder.for_each_level(graphs)
    bridge = compilers.submit(linking.link_bridge, system)
    signature = Signature(model.inputs, completed_outputs(model), model.is_seeded, stream)
    return Wheel(choices.name, system, signature, builds, bridge, b"".join(builder.store.parts))


def _stream(model: Graph, choices: Choices) -> tuple[Streamed, Graph]:
    """A session's `Stream` keeps the state, so its graph is exported as one that has none."""
    exported = ExportedStream.of(model, choices)
    streaming = replace(exported.streaming, mirrors=True)
    plan = streaming.plan()
    stream = Streamed(dict(choices.carry), dict(choices.along), dict(exported.initial), plan)
    return stream, streaming.graph(plan)


@dataclass
class _Builder:
    system: System
    compilers: Executor
    store: Store = field(default_factory=Store)

    def for_each_level(self, graphs: dict[str, Graph]) -> dict[str, dict[str, Build]]:
        """A level that only adds instructions for integers is left out if the model has no use for them."""
        builds, has_integers = {}, True
        *_, least = self.system.levels
        for level, platform in self.system.levels.items():
            is_optional = platform.target.byte_sums is not None and level != least
            if is_optional and not has_integers:
                continue
            compiled = {RUN: compile_programs(graphs[RUN], platform.target)}
            if is_optional and not (has_integers := bool(summary.integer_nodes(compiled[RUN].first))):
                continue
            if STREAM in graphs:
                compiled[STREAM] = compile_programs(graphs[STREAM], platform.target)
            builds[level] = {name: self._start(level, programs) for name, programs in compiled.items()}
        return builds

    def _start(self, level: str, programs: Programs) -> Build:
        _check_types(programs)
        platform = self.system.levels[level]
        exported = files.render(Choices("model", platform, False, False, None, "file", 1), programs)
        sources = {name: exported[name] for name in ("model.h", "model.c")}
        library = self.compilers.submit(linking.link_export, self.system, platform.cpu, sources)
        return Build(programs, sources, self.store.add(programs, exported["model.weights"]), library)


def _argument(port: ExportedPort) -> Argument:
    return Argument(port.name, port.type, len(port.shape), port.is_text, port.labels)


def _check_types(programs: Programs) -> None:
    for port in (*programs.inputs, *programs.outputs):
        if dtypes.is_narrow(port.type) and port.type != dtypes.FLOAT16:
            raise UnsupportedError(
                f"the model cannot be a wheel, because NumPy has no type for '{port.name}', which is"
                f" {dtypes.NAMES[port.type]}; cast it in the model"
            )
