"""The folder of compiled libraries. A file appears under its name only when it is complete."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path

import platformdirs

from onnxkiln.compiler.target import cpu_identity
from onnxkiln.errors import ToolchainError
from onnxkiln.frontend.source import Audience
from onnxkiln.runtime.jit import toolchain, upkeep
from onnxkiln.runtime.jit.transient import transient_folder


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
    for part in (toolchain.identity(), cpu_identity(), *parts):
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:40]


@cache
def own_code() -> bytes:
    """A digest of onnxkiln itself."""
    walk = os.walk(Path(__file__).parents[1])
    files = sorted(
        Path(top, n) for top, _, names in walk for n in names if n.endswith((".py", ".h", ".c", ".txt"))
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


@contextmanager
def writing(audience: Audience) -> Iterator[Path]:
    """A scratch folder. The files left in it join the cache afterwards, in the order of their names."""
    with _as_toolchain_error(), tempfile.TemporaryDirectory(prefix="scratch-", dir=folder()) as scratch:
        yield Path(scratch)
        for path in sorted(filter(Path.is_file, Path(scratch).iterdir())):
            if audience != "anyone":
                path.chmod(0o600)
            path.replace(folder() / path.name)
        upkeep.trim(folder())


@contextmanager
def transient() -> Iterator[Path]:
    """A scratch folder that leaves nothing. Unlike the system's temporary folder, its files may be run."""
    with _as_toolchain_error(), transient_folder(folder()) as scratch:
        yield scratch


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


def is_intact(library: Path) -> bool:
    """Loading a damaged library would crash the process, so each has its digest beside it."""
    try:
        return library.with_suffix(".sum").read_bytes() == _digest(library)
    except OSError:
        return False


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def compiled(*units: str, audience: Audience) -> Path | bytes:
    """The shared library for these C sources, which are kept beside it.

    A model's small constants are literals in both. So for this process alone, the result is the library's
    contents, and the cache gets nothing.
    """
    library = folder() / f"{key(*units)}.so"
    if not is_intact(library):
        if audience == "process":
            return _compiled_in_memory(library.name, units)
        from filelock import FileLock  # slow to import, and a cache hit needs no lock

        with _as_toolchain_error(), FileLock(library.with_suffix(".lock")):
            if not is_intact(library):
                with writing(audience) as scratch:
                    _build(units, built := scratch / library.name)
                    built.with_suffix(".sum").write_bytes(_digest(built))
    upkeep.mark_used(library)
    return library


@lru_cache(maxsize=64)
def _compiled_in_memory(name: str, units: tuple[str, ...]) -> bytes:
    with transient() as scratch:
        _build(units, scratch / name)
        return (scratch / name).read_bytes()


def _build(units: tuple[str, ...], library: Path) -> None:
    files = [library.with_suffix(f".{n}.c" if n else ".c") for n in range(len(units))]
    for file, unit in zip(files, units):
        file.write_text(unit)
    toolchain.build(files, library)
