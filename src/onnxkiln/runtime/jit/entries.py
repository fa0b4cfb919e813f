"""What a session needs to start from the cache, without reading the model: its ports, code and weights."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln.base import dtypes
from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import OnnxkilnError
from onnxkiln.frontend.source import Source
from onnxkiln.runtime.jit import cache, upkeep
from onnxkiln.runtime.jit.library import Library, Socket, aligned_bytes

_LARGEST_COPIED = 1 << 22


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    overridable: Sequence[Port]
    metadata: dict[str, Any]
    is_seeded: bool


def _key(source: Source) -> str:
    return cache.key(cache.own_code(), source.digest)


def store(source: Source, signature: Signature, library: Library) -> None:
    if source.audience == "process" or not isinstance(library.file, Path):
        return
    if any(node.operator and node.operator.custom for node in source.graph.all_nodes()):
        return  # the key says nothing of a user's Python code
    record = {
        "ports": [
            list(map(_port_record, ports))
            for ports in (signature.inputs, signature.outputs, signature.overridable)
        ],
        "metadata": signature.metadata,
        "seeded": signature.is_seeded,
        "sockets": [
            [(s.name, dtypes.NAMES[s.dtype], s.rank) for s in side]
            for side in (library.inputs, library.outputs)
        ],
        "library": library.file.name,
        "weights": library.weights.size,
        "checksum": zlib.crc32(library.weights.data),
        "external": source.pinned,
    }
    key, text = _key(source), json.dumps(record)
    with cache.writing(source.audience) as scratch:
        # Named after the record, so that a damaged record finds no weights.
        library.weights.tofile(scratch / f"{cache.key(key, text)}.bin")
    with cache.writing(source.audience) as scratch:
        (scratch / f"{key}.json").write_text(text)


def load(source: Source) -> tuple[Signature, Library] | None:
    """None if there is no entry, or only a damaged or outdated one."""
    try:
        folder, key = cache.folder(), _key(source)
        record = json.loads(text := (folder / f"{key}.json").read_text())
        weights_file = folder / f"{cache.key(key, text)}.bin"
        weights = _weights(weights_file, record["weights"])
        if (
            zlib.crc32(weights.data) != record["checksum"]
            or not cache.is_intact(folder / record["library"])
            or record["external"] != source.digests(record["external"])
        ):
            return None
        sockets = ([Socket(n, dtypes.BY_NAME[t], rank) for n, t, rank in side] for side in record["sockets"])
        inputs, outputs, overridable = ([_port(*port) for port in ports] for ports in record["ports"])
        signature = Signature(inputs, outputs, overridable, record["metadata"], record["seeded"])
        upkeep.mark_used(folder / f"{key}.json", weights_file, folder / record["library"])
        source.pinned.update(record["external"])
        return signature, Library(folder / record["library"], weights, *sockets)
    except (OSError, ValueError, TypeError, KeyError, OnnxkilnError):
        return None


def _weights(path: Path, size: int) -> Array:
    """Large weights are mapped, so that processes share them. A mapping costs a file handle, though."""
    if size > _LARGEST_COPIED:
        return np.memmap(path, np.uint8, "r", shape=size)
    with path.open("rb") as file:
        file.readinto((weights := aligned_bytes(size)).data)
    return weights


def _port_record(port: Port) -> tuple[object, ...]:
    return port.name, None if port.type is None else dtypes.describe(port.type), port.shape


def _port(name: str, kind: str | None, shape: list[Any] | None) -> Port:
    return Port(name, None if kind is None else dtypes.parse(kind), None if shape is None else tuple(shape))
