"""The folder of compiled libraries. A file appears under its name only when it is complete."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import platformdirs

from onnxkiln.errors import ToolchainError
from onnxkiln.frontend.source import Audience
from onnxkiln.runtime.jit import instructions, records, systems, toolchain, upkeep
from onnxkiln.runtime.jit.records import Miss, Record, Slot, Unavailable, Unfit
from onnxkiln.runtime.jit.transient import transient_folder

_Found = TypeVar("_Found")
_Folder: TypeAlias = AbstractContextManager[Path]

_OWN_SUFFIXES = (".py", ".h", ".c", ".txt", ".json", ".jsonl")
_LONGEST_WAIT_SECONDS = 120
"""For another process that compiles the same code. After that it is compiled here too."""


class Binary(NamedTuple):
    contents: bytes
    needs: frozenset[str]
    """The features of the CPU that it may use."""


def folder() -> Path:
    """Its files get run, so in a folder that others can write to, each user has a private one."""
    if not _exposure(path := _named_folder()):
        return path
    if exposure := _exposure(path := path / f"user-{os.geteuid()}"):
        raise ToolchainError(f"the cache {path} {exposure}; point ONNXKILN_CACHE_DIR elsewhere")
    return path


def _named_folder() -> Path:
    if named := os.environ.get("ONNXKILN_CACHE_DIR"):
        return Path(named).absolute()
    with suppress(RuntimeError):  # as in a container whose user has only a number
        if (usual := Path(platformdirs.user_cache_dir("onnxkiln"))).is_absolute():
            return usual
    raise ToolchainError("there is no cache, as this user has no home and ONNXKILN_CACHE_DIR is not set")


def _exposure(path: Path) -> str | None:
    return systems.HERE.exposure(path.stat()) if os.path.isdir(path) else None


def find(slot: Slot, read: Callable[[Record], _Found], *, last_resort: bool = False) -> _Found:
    try:
        return slot.find(folder(), read, last_resort=last_resort)
    except ToolchainError as error:
        raise Miss(str(error)) from error
    except Miss as miss:
        if exposure := _exposure(named := _named_folder()):
            raise Miss(f"the folder {named} is not trusted, as it {exposure}, and {miss}") from miss
        raise


@cache
def own_code() -> bytes:
    """A digest of onnxkiln itself."""
    walk = os.walk(Path(__file__).parents[2])
    files = sorted(Path(top, n) for top, _, names in walk for n in names if n.endswith(_OWN_SUFFIXES))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


@contextmanager
def writing(audience: Audience) -> Iterator[Path]:
    """A scratch folder. The files left in it join the cache afterwards, each record after what it names."""
    with (
        _as_toolchain_error(),
        tempfile.TemporaryDirectory(prefix=upkeep.SCRATCH_PREFIX, dir=folder()) as scratch,
    ):
        yield Path(scratch)
        for path in sorted(filter(Path.is_file, Path(scratch).iterdir()), key=lambda path: path.suffix):
            path.chmod(path.stat().st_mode & (0o644 if audience == "anyone" else 0o600))
            try:
                path.replace(folder() / path.name)
            except PermissionError:
                # Windows replaces no file that is in use. Under one name, the old one is as good.
                if not (folder() / path.name).is_file():
                    raise
        upkeep.trim(folder())


def scratch_folders(kind: Callable[[Path | None], _Folder]) -> list[Callable[[], _Folder]]:
    """In the order in which they are tried. A container may let only one be written to, or run from."""

    @contextmanager
    def in_cache() -> Iterator[Path]:
        with _as_toolchain_error(), kind(folder()) as scratch:
            yield scratch

    return [partial(kind, None), in_cache]


@contextmanager
def toolchain_folder() -> Iterator[str]:
    """For the C libraries that zig builds when it first links for a platform."""
    with _as_toolchain_error():
        yield str(folder() / "onnxkiln-toolchain")


@contextmanager
def _as_toolchain_error() -> Iterator[None]:
    try:
        # A folder that was asked for may be meant for other users too. Each file has its model's audience.
        is_shared = bool(os.environ.get("ONNXKILN_CACHE_DIR")) and folder() == _named_folder()
        folder().mkdir(systems.HERE.shared_folder_mode if is_shared else 0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ToolchainError(
            f"cannot write to the cache {folder()}: {error.strerror}; point ONNXKILN_CACHE_DIR elsewhere"
        ) from error


def compile_library(units: Sequence[str], audience: Audience) -> Binary:
    """The shared library for these C sources. The cache keeps it, and them beside it, if it can.

    A model's small constants are literals in both. So for this process alone, the cache gets nothing.
    """
    conditions = {"version of onnxkiln": own_code().hex()}
    slot = Slot("a library that the model needs", records.digest(*units), "", ".sum", conditions)
    with suppress(Miss):
        return find(slot, _read_library)
    try:
        if audience == "process":
            return _compile_for_process(slot.stem, tuple(units))
        return _compile_for_cache(slot, units, audience)
    except toolchain.CodeRejected:
        raise
    except ToolchainError as failure:
        try:
            return find(slot, _read_library, last_resort=True)
        except Miss as miss:
            raise Unavailable(str(miss), str(failure)) from failure


def _compile_for_cache(slot: Slot, units: Sequence[str], audience: Audience) -> Binary:
    from filelock import FileLock  # slow to import, and a cache hit needs no lock

    with ExitStack() as held:
        with suppress(ToolchainError), _as_toolchain_error():
            # On Windows, FileLock would take a read-only folder for a lock that is held.
            (lock := folder() / f"{slot.stem}.lock").touch(0o600)
            held.enter_context(FileLock(lock, timeout=_LONGEST_WAIT_SECONDS, mode=0o600))
        with suppress(Miss):
            return find(slot, _read_library)
        library = _compile(slot.stem, units)
        with suppress(ToolchainError), writing(audience) as scratch:
            _write_sources(scratch, slot.stem, units)
            (scratch / f"{slot.stem}.so").write_bytes(library.contents)
            (scratch / f"{slot.stem}.sum").write_bytes(slot.encode(_digest(library.contents), library.needs))
    return library


def _read_library(record: Record) -> Binary:
    """Loading a damaged library would crash the process, so its record holds its digest."""
    with records.open_trusted(path := record.path.with_suffix(".so")) as file, suppress(OSError):
        if _digest(contents := file.read()) == record.payload:
            return Binary(contents, record.needs)
    raise Unfit(f"is damaged ({path.name})")


def _digest(library: bytes) -> bytes:
    return hashlib.sha256(library).hexdigest().encode()


def _compile(name: str, units: Sequence[str]) -> Binary:
    chosen = toolchain.instruction_set(dot_product=instructions.calls_for_dot_product(units))
    toolchain.command(chosen)  # with no compiler, that is the failure to report
    failures: list[Exception] = []
    for scratch_folder in scratch_folders(transient_folder):
        try:
            with scratch_folder() as scratch:
                library = scratch / f"{name}{systems.HERE.suffix}"
                toolchain.build(_write_sources(scratch, name, units), library, chosen)
                return Binary(library.read_bytes(), chosen.features)
        except toolchain.CodeRejected:
            raise
        except (OSError, ToolchainError) as error:
            failures.append(error)
    raise next(error for error in failures if isinstance(error, ToolchainError))


_compile_for_process = lru_cache(maxsize=64)(_compile)


def _write_sources(scratch: Path, name: str, units: Sequence[str]) -> list[Path]:
    files = [scratch / (f"{name}.{n}.c" if n else f"{name}.c") for n in range(len(units))]
    for file, unit in zip(files, units):
        file.write_bytes(unit.encode())
    return files
