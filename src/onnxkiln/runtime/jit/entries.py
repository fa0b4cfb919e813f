"""What the cache keeps so that a session starts without reading its model: ports, plans and weights."""

import hashlib
import math
import pickle
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import OnnxkilnError, ToolchainError
from onnxkiln.frontend.source import Source
from onnxkiln.runtime.jit import cache, upkeep
from onnxkiln.runtime.jit.weights import Pack, WeightStore, aligned_bytes

_LARGEST_COPIED = 1 << 22
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    overridable: Sequence[Port]
    metadata: dict[str, Any]
    is_seeded: bool


class _StoredPack(NamedTuple):
    nbytes: int
    checksum: int
    offsets: dict[bytes, int]


class _Entry(NamedTuple):
    payload: object
    packs: dict[str, _StoredPack]
    external: dict[str, str]
    """The digests of the model's external data."""


def _entry_name(source: Source, key: object) -> str:
    return f"{cache.key(cache.own_code(), source.digest, repr((key, _float_mode())))}.entry"


def _float_mode() -> tuple[float, ...]:
    """Constants are folded as the calling thread rounds, and some libraries have it flush subnormals."""
    tiny, subnormal = sys.float_info.min, math.ulp(0.0)
    return 1 + tiny, 1 - tiny, -1 - tiny, tiny / 2, subnormal / tiny


def _pack_name(source: Source, pack: str) -> str:
    """Each model has files of its own, since they have the permissions of that model."""
    return f"{cache.key(source.digest, pack)}.bin"


def store(
    source: Source,
    key: object,
    payload: object,
    weights: WeightStore,
    used: Collection[str] = (),
) -> None:
    """An entry only saves time, so a cache that cannot take it is no error."""
    if source.audience == "process" or any(
        n.operator and n.operator.custom for n in source.graph.all_nodes()
    ):
        return  # the name of an entry says nothing of a user's Python code
    import cloudpickle  # host primitives hold closures

    packs = {name: weights.packs[name] for name in used}
    stored = {n: _StoredPack(x.data.size, x.checksum, x.offsets) for n, x in packs.items()}
    with suppress(ToolchainError, RecursionError):
        record = cloudpickle.dumps(_Entry(payload, stored, source.pinned))
        files = {cache.folder() / _pack_name(source, name): pack for name, pack in packs.items()}
        with cache.writing(source.audience) as scratch:
            for file, pack in files.items():
                if file not in weights.saved or not file.exists():
                    pack.data.tofile(scratch / file.name)
            (scratch / _entry_name(source, key)).write_bytes(hashlib.sha256(record).digest() + record)
        weights.saved.update(files)


def load(source: Source, key: object, weights: WeightStore) -> object:
    """The payload, once its weights are in the store. None if the entry is missing, damaged or stale."""
    try:
        folder = cache.folder()
        contents = (path := folder / _entry_name(source, key)).read_bytes()
        if hashlib.sha256(record := contents[_DIGEST_BYTES:]).digest() != contents[:_DIGEST_BYTES]:
            return None
        entry: _Entry = pickle.loads(record)
        if entry.external != source.pinned and entry.external != source.digests(entry.external):
            return None
        for name, stored in entry.packs.items():
            upkeep.mark_used(file := folder / _pack_name(source, name))
            if name not in weights.packs:
                pack = Pack(_read_weights(file, stored.nbytes), stored.offsets)
                if pack.checksum != stored.checksum:
                    return None
                weights.packs[name] = pack
                weights.saved.add(file)
    except (OSError, ValueError, ImportError, AttributeError, pickle.UnpicklingError, OnnxkilnError):
        return None
    upkeep.mark_used(path)
    source.pinned.update(entry.external)
    return entry.payload


def _read_weights(path: Path, size: int) -> Array:
    """Large weights are mapped, so that processes share them. A mapping costs a file handle, though."""
    if size > _LARGEST_COPIED:
        return np.memmap(path, np.uint8, "r", shape=size)
    with path.open("rb") as file:
        file.readinto((weights := aligned_bytes(size)).data)
    return weights
