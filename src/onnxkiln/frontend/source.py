"""A model as the user gave it. Parsing waits until it is needed, because a cached library needs none."""

from __future__ import annotations

import hashlib
import io
import mmap
import os
import stat
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from onnxkiln.base.dtypes import Array
from onnxkiln.errors import InputError, ModelError
from onnxkiln.frontend import external, pytorch
from onnxkiln.ort.options import Override

if TYPE_CHECKING:
    from onnxkiln.frontend.graph import Graph

Model: TypeAlias = "str | os.PathLike[str] | bytes | Any"
"""A path, a serialised model, an `onnx.ModelProto`, or a PyTorch module or exported program."""

Audience: TypeAlias = Literal["process", "owner", "anyone"]
"""Who may read what is compiled from a model. What is for this process alone is never kept on disk."""

_HELD_BYTES = 1 << 22


class _File:
    """A large model's file. It is held open and not in memory, so that it may be deleted meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self.digest = hashlib.file_digest(self._file, "sha256").digest()

    def read(self) -> bytes:
        # A mapping leaves the file's position alone, which forked processes share.
        with suppress(ValueError), mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            if hashlib.sha256(data := view[:]).digest() == self.digest:
                return data
        raise ModelError(f"the file {self._path} has changed since the session began; open the model again")


@dataclass(frozen=True)
class Source:
    _held: bytes | _File
    path: Path | None = None
    overrides: tuple[Override, ...] = ()
    attached: Mapping[str, bytes] | None = field(default=None, repr=False)
    """The external files that came with the model, and not from its folder."""
    _file_audience: Audience = "process"
    pinned: dict[str, str] = field(default_factory=dict, compare=False)
    """The digests of the external files, from when they or a library made from them were first read."""

    @staticmethod
    def of(model: Model, example_inputs: Any = None, dynamic_shapes: Any = None) -> Source:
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
                held = _File(path) if path.stat().st_size > _HELD_BYTES else path.read_bytes()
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

        model = self._parsed()
        attached = {**(self.attached or {}), **weights.by_location(model, files)}
        attached |= weights.detach_replacements(model, initializers)
        return Source(model.SerializeToString(), self.path, self.overrides, attached)

    def overrides_in(self, foreign_options: Any) -> tuple[Override, ...]:
        """The lengths that onnxruntime's own `SessionOptions` fix for this model."""
        from onnxkiln.frontend.foreign_options import overrides_in

        return overrides_in(foreign_options, self._parsed())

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
        return self._held if isinstance(self._held, bytes) else self._held.read()

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(self._held).digest() if isinstance(self._held, bytes) else self._held.digest
        return digest + repr(self.overrides).encode()

    @property
    def folder(self) -> Path | None:
        return self.path and self.path.parent

    @property
    def graph(self) -> Graph:
        return self._contents[0]

    @property
    def metadata(self) -> dict[str, Any]:
        return self._contents[1]

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        digests = {}
        for name in names if self.folder or self.attached else ():
            with self._open(name) as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return digests

    def external_data(self) -> dict[str, bytes]:
        """Each file's contents, once the graph has been read or a library loaded."""
        contents = {}
        for name in self.pinned:
            with self._open(name) as file:
                contents[name] = file.read()
        self._pin({name: hashlib.sha256(data).hexdigest() for name, data in contents.items()})
        return contents

    def _open(self, name: str) -> io.BufferedReader | io.BytesIO:
        if self.attached and name in self.attached:
            return io.BytesIO(self.attached[name])
        if self.folder is None:
            raise ModelError(f"the model has external data in {name}; open the model by its path")
        try:
            return external.located(self.path or Path(), name).open("rb")
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read the model's external data {name}: {error}") from error

    def _stamps(self, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """What changes when a file is written to. The reader reports those that are missing."""
        stamps: dict[str, tuple[int, ...]] = {}
        for name in names if self.folder else ():
            with suppress(OSError, ValueError):
                status = external.located(self.path or Path(), name).stat()
                stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns
        return stamps

    def _pin(self, digests: Mapping[str, str]) -> None:
        for name, digest in digests.items():
            if self.pinned.setdefault(name, digest) != digest:
                raise ModelError(f"the file {name} has changed since the session began; open the model again")

    @cached_property
    def _contents(self) -> tuple[Graph, dict[str, Any]]:
        from onnxkiln.frontend import reader, weights

        model = self._parsed()
        names = reader.external_files(model)
        stamps = self._stamps(names)
        weights.embed(model, self.attached or {})
        graph = reader.read(model, self.path)
        digests = self.digests(names)
        # Else the cache would keep the old weights under the digest of the new.
        for name, _ in stamps.items() ^ self._stamps(names).items():
            raise ModelError(f"the file {name} changed while it was read; open the model again")
        self._pin(digests)
        return graph, reader.metadata(model)

    def _parsed(self) -> Any:
        from onnxkiln.frontend import reader

        model = reader.parse(self.data, str(self.path or "the data given"))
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
    """`Source.of(model).graph` for callers that need no cache key: it copies less, and hashes less."""
    from onnxkiln.frontend import reader

    if isinstance(model, Source) and (model.pinned or model.attached or "_contents" in vars(model)):
        return model.graph
    proto: Any = model
    if type(model).__name__ == "ModelProto" and proto.ir_version and proto.HasField("graph"):
        return reader.read(proto, None)
    source = Source.of(model)
    proto, path = source._parsed(), source.path
    del source  # the file's bytes go before the arrays come
    return reader.read(proto, path)
