"""The cache's records. Each says what it was built with and what it needs, so a miss can say why.

A record's name is made of three digests: of its subject, such as a model; of its key, such as one of the
model's plans; and of how it was built. So what this machine would build is found by name, and what other
machines built for the same key by listing the folder.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, TypeVar

from onnxkiln.errors import ToolchainError
from onnxkiln.runtime.jit import instructions, systems, toolchain, upkeep

_Found = TypeVar("_Found")
_FORMAT = 1
_SUBJECT_DIGITS, _KEY_DIGITS, _BUILD_DIGITS = 16, 12, 12
_CHECKSUM_BYTES = 32


class Miss(Exception):
    """The cache cannot serve something. The message says why."""


class Unfit(Exception):
    """One record cannot be used. The message goes on from "it"."""


class Unavailable(ToolchainError):
    """Code is neither in the cache, nor can it be compiled."""

    def __init__(self, miss: str, failure: str) -> None:
        super().__init__(miss, failure)
        self.miss, self.failure = miss, failure

    def __str__(self) -> str:
        return f"{self.miss}; and {self.failure}"


@dataclass(frozen=True)
class _Stamp:
    conditions: Mapping[str, str]
    """All must be as they are here. Each has the name that a miss calls it by."""
    setting: str
    compiler: str | None
    offered: list[str]
    """The features of the CPU that the compiler was free to use."""
    needs: list[str]
    """Those of them that the code may use. A record with no code has none."""


class Record(NamedTuple):
    path: Path
    payload: bytes
    needs: frozenset[str]


def open_trusted(path: Path) -> BufferedReader:
    """The file is examined once it is open, so that nobody can swap it meanwhile."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise Unfit(f"has lost the file {path.name}") from None
    except OSError as error:
        raise Unfit(f"is in a file that this user cannot read ({path.name}: {error.strerror})") from error
    if exposure := systems.HERE.exposure(os.fstat(file.fileno())):
        file.close()
        raise Unfit(f"is in a file that {exposure} ({path.name})")
    return file


def digest(*parts: str | bytes) -> str:
    hashed = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashed)).hexdigest()[:40]


@dataclass(frozen=True)
class Slot:
    """The place of one thing in the cache."""

    noun: str
    subject: str
    key: str
    suffix: str
    conditions: Mapping[str, str]

    @cached_property
    def stem(self) -> str:
        """Names what this machine builds."""
        return self._prefix + digest(json.dumps(asdict(self._here)))[:_BUILD_DIGITS]

    def encode(self, payload: bytes, needs: Collection[str]) -> bytes:
        body = json.dumps(asdict(replace(self._here, needs=sorted(needs)))).encode() + b"\n" + payload
        return self._checksum(body) + body

    def find(self, folder: Path, read: Callable[[Record], _Found], *, last_resort: bool = False) -> _Found:
        """What `read` makes of the best record that is fit to use. It may raise `Unfit` too.

        Code from another compiler, or for a lesser CPU, serves only if none can be compiled.
        """
        objections: dict[str, None] = {}
        for path in self._candidates(folder):
            try:
                stamp, payload = self._decode(path)
                self._check(stamp, last_resort or self._here.compiler is None)
                found = read(Record(path, payload, frozenset(stamp.needs)))
            except Unfit as objection:
                objections[f"it {objection}"] = None
            else:
                upkeep.mark_used(path)
                return found
        if objections:
            raise Miss(f"the cache {folder} has {self.noun}, but {', or '.join(objections)}")
        if any(map(_needs_of, self._named(folder, self._prefix[:_SUBJECT_DIGITS]))):
            raise Miss(f"the cache {folder} has {self.noun}, but was not warmed with this kind of call")
        raise Miss(f"the cache {folder} does not have {self.noun}")

    @cached_property
    def _prefix(self) -> str:
        return digest(self.subject)[:_SUBJECT_DIGITS] + digest(self.key)[:_KEY_DIGITS]

    @cached_property
    def _here(self) -> _Stamp:
        conditions = {
            "format of the cache": str(_FORMAT),
            "platform or version of Python": f"{sys.platform} {EXTENSION_SUFFIXES[0]}",
            **self.conditions,
        }
        offered = sorted(toolchain.instruction_set().features)
        return _Stamp(conditions, toolchain.setting(), toolchain.identity(), offered, [])

    def _checksum(self, body: bytes) -> bytes:
        """It covers the whole key, so a record is of no use under another's name."""
        checksum = hashlib.sha256(digest(self.subject, self.key).encode())
        checksum.update(body)
        return checksum.digest()

    def _candidates(self, folder: Path) -> Iterator[Path]:
        """This machine's own comes first, and then those that make the most of the CPU."""
        if os.path.exists(own := folder / f"{self.stem}{self.suffix}"):
            yield own
        others = [path for path in self._named(folder, self._prefix) if path != own]
        yield from sorted(others, key=lambda path: -len(_needs_of(path)))

    def _named(self, folder: Path, prefix: str) -> list[Path]:
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            raise Miss(f"the cache {folder} does not exist") from None
        except OSError as error:
            raise Miss(f"this user cannot read the cache {folder}: {error.strerror}") from error
        return sorted(
            folder / name for name in names if name.startswith(prefix) and name.endswith(self.suffix)
        )

    def _decode(self, path: Path) -> tuple[_Stamp, bytes]:
        with open_trusted(path) as file, suppress(OSError, TypeError):
            checksum, body = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == self._checksum(body):
                stamp, _, payload = body.partition(b"\n")
                return _Stamp(**json.loads(stamp)), payload
        raise Unfit(f"is damaged ({path.name})")

    def _check(self, stamp: _Stamp, cannot_compile: bool) -> None:
        here = self._here
        for name, value in here.conditions.items():
            if stamp.conditions.get(name) != value:
                raise Unfit(f"was built with another {name}")
        if lacking := instructions.lacking(stamp.needs):
            raise Unfit(f"needs {', '.join(lacking)}, which this machine lacks")
        if stamp.setting != here.setting and (here.setting or not cannot_compile):
            raise Unfit("was built with another ONNXKILN_CC")
        if not cannot_compile and stamp.compiler != here.compiler:
            raise Unfit("was built with another compiler")
        if not cannot_compile and not set(here.offered) <= set(stamp.offered):
            raise Unfit("was built for a lesser CPU")


def _needs_of(path: Path) -> list[str]:
    """Unchecked, so only for choosing an order or a message."""
    try:
        with open_trusted(path) as file:
            file.seek(_CHECKSUM_BYTES)
            return list(json.loads(file.readline())["needs"])
    except (Unfit, OSError, ValueError, LookupError, TypeError):
        return []
