"""A model as the user gave it. Parsing waits until it is needed, because a cached library needs none."""

from __future__ import annotations

import hashlib
import mmap
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from onnxkiln.errors import InputError, ModelError
from onnxkiln.frontend import pytorch

if TYPE_CHECKING:
    from onnxkiln.frontend.graph import Graph

Model: TypeAlias = "str | os.PathLike[str] | bytes | Any"
"""A path, a serialised model, an `onnx.ModelProto`, or a PyTorch module or exported program."""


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
    pinned: dict[str, str] = field(default_factory=dict, compare=False)
    """The digests of the external files that a cached library was made from."""

    @staticmethod
    def of(model: Model, example_inputs: Any = None, dynamic_shapes: Any = None) -> Source:
        path = Path(model).absolute() if isinstance(model, str | os.PathLike) else None
        if pytorch.is_program(model) or (path is not None and path.suffix == ".pt2"):
            return Source(pytorch.converted(path or model, example_inputs, dynamic_shapes), path)
        if example_inputs is not None or dynamic_shapes is not None:
            raise InputError("example_inputs and dynamic_shapes are for a torch.nn.Module only")
        if isinstance(model, bytes | bytearray | memoryview):
            return Source(bytes(model))
        if path is not None:
            try:
                return Source(_File(path) if path.stat().st_size > _HELD_BYTES else path.read_bytes(), path)
            except OSError as error:
                raise ModelError(f"cannot read the model {model}: {error.strerror}") from error
            except ValueError as error:
                raise ModelError(f"cannot read the model {model!r:.100}: {error}") from error
        if type(model).__name__ == "ModelProto":
            return Source(cast(Any, model).SerializeToString())
        raise InputError(f"expected a path, bytes or an onnx.ModelProto, found {type(model).__name__}")

    @property
    def data(self) -> bytes:
        return self._held if isinstance(self._held, bytes) else self._held.read()

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self._held).digest() if isinstance(self._held, bytes) else self._held.digest

    @property
    def folder(self) -> Path | None:
        return self.path and self.path.parent

    @property
    def graph(self) -> Graph:
        return self._contents[0]

    @property
    def external_files(self) -> list[str]:
        return self._contents[1]

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        digests = {}
        for name in names if self.folder else ():
            with open(f"{self.folder}/{name}", "rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return digests

    @cached_property
    def _contents(self) -> tuple[Graph, list[str]]:
        from onnxkiln.frontend import reader

        model = reader.parse(self.data, str(self.path or "the data given"))
        graph = reader.read(model, self.folder)
        for name, digest in self.digests(self.pinned).items():
            if digest != self.pinned[name]:
                raise ModelError(f"the file {name} has changed since the session began; open the model again")
        return graph, reader.external_files(model)


def read_graph(model: Model) -> Graph:
    """`Source.of(model).graph` with fewer copies of the weights, for callers that need no cache key."""
    from onnxkiln.frontend import reader

    proto: Any = model
    if type(model).__name__ == "ModelProto" and proto.ir_version and proto.HasField("graph"):
        return reader.read(proto, None)
    source = Source.of(model)
    proto, folder = reader.parse(source.data, str(source.path or "the data given")), source.folder
    del source  # the file's bytes go before the arrays come
    return reader.read(proto, folder)
