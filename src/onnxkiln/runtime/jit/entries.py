"""What the cache keeps so that a session starts without reading its model: ports, plans and weights."""

import math
import pickle
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.dtypes import Array, Port
from onnxkiln.errors import OnnxkilnError, ToolchainError
from onnxkiln.frontend.source import Source
from onnxkiln.runtime.jit import cache, records, upkeep
from onnxkiln.runtime.jit.records import Miss, Record, Slot, Unfit
from onnxkiln.runtime.jit.weights import Pack, WeightStore, aligned_bytes

_LARGEST_COPIED = 1 << 22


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


def _slot(source: Source, key: object) -> Slot:
    conditions = {
        "version of onnxkiln": cache.own_code().hex(),
        "mode of floating-point arithmetic": repr(_float_mode()),
    }
    return Slot("this model", source.digest.hex(), repr(key), ".entry", conditions)


def _float_mode() -> tuple[float, ...]:
    """Constants are folded as the calling thread rounds, and some libraries have it flush subnormals."""
    tiny, subnormal = sys.float_info.min, math.ulp(0.0)
    return 1 + tiny, 1 - tiny, -1 - tiny, tiny / 2, subnormal / tiny


def _pack_name(source: Source, pack: str) -> str:
    """Each model has files of its own, since they have the permissions of that model."""
    return f"{records.digest(source.digest, pack)}.bin"


def store(
    source: Source,
    key: object,
    payload: object,
    weights: WeightStore,
    used: Collection[str] = (),
    needs: Collection[str] = (),
) -> None:
    """An entry only saves time, so a cache that cannot take it is no error.

    `used` names the payload's packs of weights, and `needs` the features of the CPU that its code may use.
    """
    if source.audience == "process" or any(
        n.operator and n.operator.custom for n in source.graph.all_nodes()
    ):
        return  # the name of an entry says nothing of a user's Python code
    import cloudpickle  # host primitives hold closures

    packs = {name: weights.packs[name] for name in used}
    stored = {n: _StoredPack(x.data.size, x.checksum, x.offsets) for n, x in packs.items()}
    with suppress(ToolchainError, RecursionError):
        slot, entry = _slot(source, key), cloudpickle.dumps(_Entry(payload, stored, source.pinned))
        files = {cache.folder() / _pack_name(source, name): pack for name, pack in packs.items()}
        with cache.writing(source.audience) as scratch:
            for file, pack in files.items():
                if file not in weights.saved or not file.exists():
                    pack.data.tofile(scratch / file.name)
            (scratch / f"{slot.stem}{slot.suffix}").write_bytes(slot.encode(entry, needs))
        weights.saved.update(files)


def load(source: Source, key: object, weights: WeightStore) -> object:
    """The payload, once its weights are in the store. None if the entry is missing, damaged or stale."""
    with suppress(Miss):
        return cache.find(_slot(source, key), partial(_read_entry, source, weights))
    return None


def load_as_last_resort(source: Source, key: object, weights: WeightStore) -> object:
    """For when compiling has failed: any payload that can run here, or else a `Miss`."""
    return cache.find(_slot(source, key), partial(_read_entry, source, weights), last_resort=True)


def _read_entry(source: Source, weights: WeightStore, record: Record) -> object:
    try:
        entry: _Entry = pickle.loads(record.payload)
    except (ValueError, ImportError, AttributeError, pickle.UnpicklingError) as error:
        raise Unfit(f"was built with other packages ({error})") from error
    try:
        if entry.external != source.pinned and entry.external != source.digests(entry.external):
            raise Unfit("was built from other external data")
    except OnnxkilnError as error:
        raise Unfit(f"was built from other external data ({error})") from error
    for name, stored in entry.packs.items():
        upkeep.mark_used(file := record.path.with_name(_pack_name(source, name)))
        if name not in weights.packs:
            weights.packs[name] = _read_pack(file, stored)
            weights.saved.add(file)
    source.pinned.update(entry.external)
    return entry.payload


def _read_pack(path: Path, stored: _StoredPack) -> Pack:
    """Large weights are mapped, so that processes share them. A mapping costs a file handle, though."""
    with records.open_trusted(path) as file, suppress(OSError, ValueError):
        if stored.nbytes > _LARGEST_COPIED:
            data: Array = np.memmap(file, np.uint8, "r", shape=stored.nbytes)
        else:
            file.readinto((data := aligned_bytes(stored.nbytes)).data)
        if (pack := Pack(data, stored.offsets)).checksum == stored.checksum:
            return pack
    raise Unfit(f"has damaged weights ({path.name})")
