"""A model as the user gave it. Parsing waits until it is needed, because a cached library needs none."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError, ModelError
from onnxkiln.frontend import pytorch
from onnxkiln.frontend.contents import File, Memory
from onnxkiln.frontend.external import ModelFiles
from onnxkiln.ort.options import Override

if TYPE_CHECKING:
    from onnxkiln.frontend.graph import Graph

Model: TypeAlias = "str | os.PathLike[str] | bytes | Any"
"""A path, a serialised model, an `onnx.ModelProto`, or a PyTorch module or exported program."""

Audience: TypeAlias = Literal["process", "owner", "anyone"]
"""Who may read what is compiled from a model. What is for this process alone is never kept on disk."""

_HELD_BYTES = 1 << 22


@dataclass(frozen=True)
class Source:
    _held: bytes | File
    path: Path | None = None
    overrides: tuple[Override, ...] = ()
    attached: Mapping[str, bytes] | None = field(default=None, repr=False)
    """The external files that came with the model, and not from its folder."""
    _file_audience: Audience = "process"
    pinned: dict[str, str] = field(default_factory=dict, compare=False)
    """The digests of the external files, from when they or a library made from them were first read."""
    data_folder: Path | None = None
    """Where the external files are, if not beside the model."""
    seed: int | None = None
    """For the random nodes that have none."""

    @staticmethod
    def of(
        model: Model, example_inputs: Any = None, dynamic_shapes: Any = None, *, hashed: bool = True
    ) -> Source:
        """Only a source that is `hashed` has a digest, and so a place in the cache."""
        if isinstance(model, Source):
            return model
        path = Path(model).absolute() if isinstance(model, str | os.PathLike) else None
        if pytorch.is_program(model) or (path is not None and path.suffix == ".pt2"):
            data = pytorch.converted(path or model, example_inputs, dynamic_shapes)
            return Source(data, path, _file_audience=_audience_of(path) if path else "process")
        if example_inputs is not None or dynamic_shapes is not None:
            raise InputError("example_inputs and dynamic_shapes are for a torch.nn.Module only")
        if isinstance(model, bytes | bytearray | memoryview):
            return Source(bytes(model))
        if path is not None:
            try:
                is_large = path.stat().st_size > _HELD_BYTES
                held = File(path, hashed=hashed, hold=True) if is_large else path.read_bytes()
                return Source(held, path, _file_audience=_audience_of(path))
            except OSError as error:
                raise ModelError(f"cannot read the model {model}: {error.strerror}") from error
            except ValueError as error:
                raise ModelError(f"cannot read the model {model!r:.100}: {error}") from error
        if type(model).__name__ == "ModelProto":
            return Source(cast(Any, model).SerializeToString())
        raise InputError(f"expected a path, bytes or an onnx.ModelProto, found {type(model).__name__}")

    def with_weights(self, initializers: Mapping[str, Array], files: Mapping[str, bytes]) -> Source:
        """With other contents for some initializers, and for some external files."""
        from onnxkiln.frontend import weights

        model = self._parsed(self.data)
        attached = {**(self.attached or {}), **weights.by_location(model, files)}
        attached |= weights.detach_replacements(model, initializers)
        data = model.SerializeToString()
        return Source(data, self.path, self.overrides, attached, data_folder=self.data_folder)

    def with_seed(self, seed: int) -> Source:
        """A model that has no use for it stays the same, and so keeps its place in the cache."""
        from onnxkiln.frontend.randomness import lacks_seed

        return replace(self, seed=seed) if any(map(lacks_seed, self.graph.all_nodes())) else self

    def overrides_in(self, foreign_options: Any) -> tuple[Override, ...]:
        """The lengths that onnxruntime's own `SessionOptions` fix for this model."""
        from onnxkiln.frontend.foreign_options import overrides_in

        return overrides_in(foreign_options, self._outline())

    @cached_property
    def audience(self) -> Audience:
        """No wider than that of the model's files."""
        if self._file_audience != "anyone" or self.folder is None:
            return self._file_audience
        self.graph  # noqa: B018 - reading it finds the external files
        is_open = all(_audience_of(self.folder / name) == "anyone" for name in self.pinned)
        return "anyone" if is_open else "owner"

    @property
    def data(self) -> bytes:
        return self._held if isinstance(self._held, bytes) else self._held.whole()

    @cached_property
    def digest(self) -> bytes:
        return self._model.digest + repr((self.overrides, self.seed)).encode()

    @property
    def folder(self) -> Path | None:
        return self.data_folder or (self.path and self.path.parent)

    @property
    def graph(self) -> Graph:
        return self._contents[0]

    @property
    def metadata(self) -> dict[str, Any]:
        return self._contents[1]

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._open(name).digest.hex() for name in names if self.folder or self.attached}

    def external_data(self) -> dict[str, bytes]:
        """Each file's contents, once the graph has been read or a library loaded."""
        self._pin(self.digests(self.pinned))
        return {name: self._open(name).whole() for name in self.pinned}

    @cached_property
    def _model(self) -> File | Memory:
        return Memory(self._held) if isinstance(self._held, bytes) else self._held

    @cached_property
    def _files(self) -> ModelFiles:
        return ModelFiles(self.path, self._model, self.attached or {}, hashed=True, folder=self.data_folder)

    def _open(self, name: str) -> File | Memory:
        try:
            return self._files.open(name)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read the model's external data {name}: {error}") from error

    def _pin(self, digests: Mapping[str, str]) -> None:
        for name, digest in digests.items():
            if self.pinned.setdefault(name, digest) != digest:
                raise ModelError(f"the file {name} has changed since the session began; open the model again")

    @cached_property
    def _contents(self) -> tuple[Graph, dict[str, Any]]:
        from onnxkiln.frontend import reader

        model = self._outline()
        graph = reader.read(model, self._files, self.seed)
        unread = reader.external_files(model) if model.functions else []  # a function may never be called
        self._pin(self.digests([*self._files.opened, *unread]))
        return graph, reader.metadata(model)

    def _outline(self) -> Any:
        """The parsed model. If it is large, the data of its large tensors stays where it is."""
        if self._model.size <= _HELD_BYTES:
            return self._parsed(self.data)
        from onnxkiln.frontend import wire

        return self._parsed(wire.without_large_data(self._model))

    def _parsed(self, data: bytes) -> Any:
        from onnxkiln.frontend import reader

        model = reader.parse(data, str(self.path or "the data given"))
        reader.override_lengths(model, self.overrides)
        return model


def _audience_of(path: Path) -> Audience:
    """A pipe, or a file in memory that has no name, is no more on disk than bytes are."""
    try:
        status, folders = path.stat(), [folder.stat() for folder in path.resolve().parents]
    except OSError:
        return "process"
    if not stat.S_ISREG(status.st_mode) or not status.st_nlink:
        return "process"
    is_open = status.st_mode & stat.S_IROTH and all(folder.st_mode & stat.S_IXOTH for folder in folders)
    return "anyone" if is_open else "owner"


def read_graph(model: Model) -> Graph:
    """`Source.of(model).graph` for callers that need no cache key: it hashes no file."""
    from onnxkiln.frontend import reader

    if isinstance(model, Source) and (model.pinned or model.attached or "_contents" in vars(model)):
        return model.graph
    proto: Any = model
    if type(model).__name__ == "ModelProto" and proto.ir_version and proto.HasField("graph"):
        return reader.read(proto, None)
    source = Source.of(model, hashed=False)
    return reader.read(source._outline(), ModelFiles(source.path, source._model, folder=source.data_folder))
