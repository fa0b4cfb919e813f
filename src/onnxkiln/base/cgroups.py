"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def memory_limits() -> Iterator[int]:
    """In bytes, one for each group that has a limit."""
    for folder in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # no such file, or the limit is "max"
                yield int((folder / name).read_text())


def core_limits() -> Iterator[int]:
    """The cores that each group's quota pays for, rounded up."""
    for folder in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield -(-quota // period)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's own group and of its ancestors, as far up as they are mounted."""
    memberships = [line.split(":", 2)[1:] for line in _lines("cgroup")]
    for root, mount_point, controllers in _mounts():
        wanted = controller if controllers else ""  # version 2 has one hierarchy, and lists no controllers
        for listed, group in memberships:
            if wanted not in listed.split(",") or wanted not in controllers.split(","):
                continue
            yield mount_point
            if (path := PurePosixPath(group)).is_relative_to(root) and ".." not in path.parts:
                steps = path.relative_to(root).parts
                yield from (mount_point.joinpath(*steps[: depth + 1]) for depth in range(len(steps)))


def _mounts() -> Iterator[tuple[str, Path, str]]:
    """For each mounted hierarchy: the group at its top, its folder, and in version 1 its controllers."""
    for line in _lines("mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        if filesystem.startswith(("cgroup ", "cgroup2 ")):
            root, mount_point = map(_unescaped, mount.split(" ")[3:5])
            kind, _, options = filesystem.split(" ")[:3]
            yield root, Path(mount_point), options if kind == "cgroup" else ""


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _lines(name: str) -> list[str]:
    try:
        return list(map(os.fsdecode, (_PROCESS / name).read_bytes().splitlines()))
    except OSError:  # not Linux
        return []
