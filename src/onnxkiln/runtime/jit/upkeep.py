"""Keep the cache within its size, by removing what was used longest ago."""

import os
import re
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from onnxkiln.errors import InputError

SCRATCH_PREFIX = "onnxkiln-scratch-"
_OURS = re.compile(
    r"[0-9a-f]{40}(?=(\.\d+)?\.(c|so|sum|lock|json|entry|bin)$)|onnxkiln-(scratch-\w{8}|toolchain)$"
)
"""The folder may be one that holds other things too."""
_DEFAULT_MEGABYTES = 4096
_IN_USE_SECONDS = 60
_ABANDONED_SECONDS = 24 * 3600


@dataclass
class Item:
    """Files that are only of use together."""

    paths: list[Path] = field(default_factory=list)
    nbytes: int = 0
    used: float = 0

    @property
    def is_scratch(self) -> bool:
        return self.paths[0].name.startswith(SCRATCH_PREFIX)

    def remove(self) -> bool:
        """Whether it is gone. A mapped file's contents stay with its process; on Windows the file stays."""
        for path in self.paths:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                with suppress(OSError):
                    path.unlink()
        return not any(map(os.path.lexists, self.paths))


def limit() -> int:
    text = os.environ.get("ONNXKILN_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise InputError(f"ONNXKILN_CACHE_MB is {text!r}; expected a whole number of megabytes")
    return int(text) << 20


def items(folder: Path) -> list[Item]:
    """Oldest first."""
    found: defaultdict[str, Item] = defaultdict(Item)
    for path in folder.iterdir() if folder.is_dir() else ():
        with suppress(FileNotFoundError, PermissionError):  # another process is tidying up too
            if name := _OURS.match(path.name):
                statuses = [part.lstat() for part in (path, *path.rglob("*"))]
                item = found[name[0]]
                item.paths.append(path)
                item.nbytes += sum(status.st_size for status in statuses)
                item.used = max(item.used, *(status.st_mtime for status in statuses))
    return sorted(found.values(), key=lambda item: item.used)


def mark_used(*paths: Path) -> None:
    with suppress(OSError):  # a read-only cache still serves
        for path in paths:
            os.utime(path)


def trim(folder: Path) -> None:
    """What another process may be about to load is spared, so the limit can be passed for a minute."""
    most, now, stamp = limit(), time.time(), folder / "last-trimmed"
    if stamp.exists() and 0 <= now - stamp.stat().st_mtime < _IN_USE_SECONDS:
        return  # listing a full cache takes longer than compiling a small model
    stamp.touch()
    held = items(folder)
    excess = sum(item.nbytes for item in held) - most
    for item in held:
        idle = now - item.used
        is_due = idle > _ABANDONED_SECONDS if item.is_scratch else excess > 0 and idle > _IN_USE_SECONDS
        if is_due and item.remove():
            excess -= item.nbytes
