"""The folder of compiled libraries. A file appears under its name only when it is complete."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

import platformdirs

from onnxkiln.base import cpu
from onnxkiln.errors import ToolchainError
from onnxkiln.frontend.source import Audience
from onnxkiln.runtime.jit import toolchain, upkeep
from onnxkiln.runtime.jit.transient import transient_folder

_OWN_SUFFIXES = (".py", ".h", ".c", ".txt", ".json", ".jsonl")
_LONGEST_WAIT_SECONDS = 120
"""For another process that compiles the same code. After that it is compiled here too."""


def folder() -> Path:
    """Its files get run, so in a folder that others can write to, each user has a private one."""
    path = Path(os.environ.get("ONNXKILN_CACHE_DIR") or platformdirs.user_cache_dir("onnxkiln")).absolute()
    if _is_exposed(path) and _is_exposed(path := path / f"user-{os.getuid()}"):
        raise ToolchainError(f"others can write to the cache {path}; point ONNXKILN_CACHE_DIR elsewhere")
    return path


def _is_exposed(path: Path) -> bool:
    if os.name != "posix" or not os.path.isdir(path):
        return False
    status = path.stat()
    return status.st_uid not in (0, os.getuid()) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def key(*parts: str | bytes) -> str:
    """A name for what these parts give with this compiler on this CPU."""
    digest = hashlib.sha256()
    for part in (toolchain.identity(), cpu.identity(), *parts):
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:40]


@cache
def own_code() -> bytes:
    """A digest of onnxkiln itself."""
    walk = os.walk(Path(__file__).parents[2])
    files = sorted(Path(top, n) for top, _, names in walk for n in names if n.endswith(_OWN_SUFFIXES))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


@contextmanager
def writing(audience: Audience) -> Iterator[Path]:
    """A scratch folder. The files left in it join the cache afterwards, in the order of their names."""
    with (
        _as_toolchain_error(),
        tempfile.TemporaryDirectory(prefix=upkeep.SCRATCH_PREFIX, dir=folder()) as scratch,
    ):
        yield Path(scratch)
        for path in sorted(filter(Path.is_file, Path(scratch).iterdir())):
            if audience != "anyone":
                path.chmod(0o600)
            path.replace(folder() / path.name)
        upkeep.trim(folder())


@contextmanager
def transient() -> Iterator[Path]:
    """A scratch folder in the cache that leaves nothing."""
    with _as_toolchain_error(), transient_folder(folder()) as scratch:
        yield scratch


SCRATCH_FOLDERS = (transient_folder, transient)
"""In the order in which they are tried. A container may let only one be written to, or run from."""


@contextmanager
def toolchain_folder() -> Iterator[str]:
    """For the C libraries that zig builds when it first links for a platform."""
    with _as_toolchain_error():
        yield str(folder() / "onnxkiln-toolchain")


@contextmanager
def _as_toolchain_error() -> Iterator[None]:
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ToolchainError(
            f"cannot write to the cache {folder()}: {error.strerror}; point ONNXKILN_CACHE_DIR elsewhere"
        ) from error


def compile_library(units: Sequence[str], audience: Audience) -> bytes:
    """The shared library for these C sources. The cache keeps it, and them beside it, if it can.

    A model's small constants are literals in both. So for this process alone, the cache gets nothing.
    """
    name = key(*units)
    if (library := _cached_library(name)) is not None:
        return library
    if audience == "process":
        return _compile_for_process(name, tuple(units))
    from filelock import FileLock  # slow to import, and a cache hit needs no lock

    with ExitStack() as held:
        with suppress(ToolchainError), _as_toolchain_error():
            held.enter_context(FileLock(folder() / f"{name}.lock", timeout=_LONGEST_WAIT_SECONDS))
        if (library := _cached_library(name)) is None:
            library = _compile(name, units)
            with suppress(ToolchainError), writing(audience) as scratch:
                _write_sources(scratch, name, units)
                (scratch / f"{name}.so").write_bytes(library)
                (scratch / f"{name}.sum").write_bytes(_digest(library))
    return library


def _cached_library(name: str) -> bytes | None:
    """Loading a damaged library would crash the process, so each has its digest beside it."""
    with suppress(OSError, ToolchainError):
        library = (path := folder() / f"{name}.so").read_bytes()
        if path.with_suffix(".sum").read_bytes() == _digest(library):
            upkeep.mark_used(path)
            return library
    return None


def _digest(library: bytes) -> bytes:
    return hashlib.sha256(library).hexdigest().encode()


def _compile(name: str, units: Sequence[str]) -> bytes:
    failures: list[Exception] = []
    for scratch_folder in SCRATCH_FOLDERS:
        try:
            with scratch_folder() as scratch:
                toolchain.build(_write_sources(scratch, name, units), library := scratch / f"{name}.so")
                return library.read_bytes()
        except toolchain.CodeRejected:
            raise
        except (OSError, ToolchainError) as error:
            failures.append(error)
    raise next(error for error in failures if isinstance(error, ToolchainError))


_compile_for_process = lru_cache(maxsize=64)(_compile)


def _write_sources(scratch: Path, name: str, units: Sequence[str]) -> list[Path]:
    files = [scratch / (f"{name}.{n}.c" if n else f"{name}.c") for n in range(len(units))]
    for file, unit in zip(files, units):
        file.write_text(unit)
    return files
