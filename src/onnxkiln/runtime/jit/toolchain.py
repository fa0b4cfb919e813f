"""The C compiler: the `ziglang` wheel's Clang, or the one that `ONNXKILN_CC` names."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln.errors import ToolchainError
from onnxkiln.ort.options import usable_cores
from onnxkiln.runtime.jit import instructions, processes, systems
from onnxkiln.runtime.jit.instructions import InstructionSet

# No -ffast-math: NaN, infinity and rounding must behave as they do in NumPy.
FLAGS = ["-std=c11", "-O2", "-g0", "-fPIC", "-fno-math-errno", "-fwrapv", "-fomit-frame-pointer"]
_SAMPLED_BYTES = 1 << 17
_DIAGNOSTIC = re.compile(r"\.c:\d+:\d+: error: |undefined (symbol|reference)")
"""A missing header is a `fatal error`, and a full disk or a bad flag has no place in the source."""


class CodeRejected(ToolchainError):
    """A compiler that works has refused the generated C. That is a bug, which no fallback may hide."""


def setting() -> str:
    return os.environ.get("ONNXKILN_CC", "").strip()


def instruction_set(*, dot_product: bool = True) -> InstructionSet:
    """A user's own `-m` flags may turn on anything."""
    if re.search(r"""\s["']?-m""", setting()):
        return instructions.of_this_cpu_alone()
    return instructions.best(dot_product=dot_product)


def command(chosen: InstructionSet) -> list[str]:
    """The compiler with its flags."""
    if not setting():
        return [*systems.HERE.bundled_compiler(zig(), chosen), *FLAGS]
    (program, *words), flags = _users_command()
    if (found := shutil.which(program)) is None:
        raise ToolchainError(f"cannot find the C compiler {program}, which ONNXKILN_CC names")
    return [found, *words, *FLAGS, *chosen.flags, *flags]


def _users_command() -> tuple[list[str], list[str]]:
    """Words such as those of `ccache gcc`, which go before our flags, and flags that override ours."""
    try:
        program, *rest = systems.HERE.split_command(setting())
    except ValueError as error:
        raise ToolchainError(f"cannot read ONNXKILN_CC as a command: {error}") from error
    words = list(takewhile(lambda word: not word.startswith("-"), rest))
    return [program, *words], rest[len(words) :]


def zig() -> str:
    package = importlib.util.find_spec("ziglang")
    program = (
        package and package.origin and shutil.which(Path(package.origin).with_name(systems.HERE.zig_file))
    )
    if not program:
        raise ToolchainError("there is no C compiler: install the package ziglang, or set ONNXKILN_CC")
    return str(program)


def identity() -> str | None:
    """Changes whenever the compiler does, also behind a wrapper such as `ccache`. None if there is none.

    Paths and times are no part of it, since they change when an image is built or unpacked.
    """
    with suppress(OSError, ToolchainError):
        program, *wrapped = map(shutil.which, _users_command()[0]) if setting() else [zig()]
        if program is not None:
            statuses = {path: os.stat(path) for path in (program, *wrapped) if path}
            return " ".join(_fingerprint(path, s.st_size, s.st_ctime_ns) for path, s in statuses.items())
    return None


@lru_cache
def _fingerprint(path: str, size: int, changed: int) -> str:
    """A compiler is too large to read at each start. Its ends hold its build's id and its sections' sizes."""
    with open(path, "rb") as file:
        digest = hashlib.sha256(file.read(_SAMPLED_BYTES))
        file.seek(max(size - _SAMPLED_BYTES, 0))
        digest.update(file.read())
    return f"{size}:{digest.hexdigest()[:16]}"


def build(sources: Sequence[Path], library: Path, chosen: InstructionSet | None = None) -> None:
    """Compile the sources side by side, with a progress bar on a terminal, and link them."""
    from concurrent.futures import ThreadPoolExecutor, as_completed

    from onnxkiln.base.progress import Progress

    system, compiler = systems.HERE, command(chosen or instruction_set())
    link = system.link if setting() else system.bundled_link
    with TemporaryDirectory(dir=library.parent) as scratch, ThreadPoolExecutor(usable_cores()) as pool:
        objects = [Path(scratch, f"{number}.o") for number in range(len(sources))]
        steps: list[list[str | Path]] = [
            [*compiler, "-c", source, "-o", target] for source, target in zip(sources, objects)
        ]
        if is_one_step := len(sources) == 1 and system.links_while_compiling:
            steps = [link(compiler, sources, library)]
        jobs = [pool.submit(run, step, scratch) for step in steps]
        with Progress("onnxkiln: compiling", len(jobs), "file") as progress:
            for job in as_completed(jobs):
                job.result()
                progress.update()
        if not is_one_step:
            run(link(compiler, objects, library), scratch)


def run(arguments: Sequence[str | Path], scratch: str, kept: str | None = None) -> None:
    """Run a compiler. What it makes from the sources goes in `scratch`, and zig's own libraries in `kept`."""
    folders = dict.fromkeys(["TMPDIR", "TMP", "ZIG_LOCAL_CACHE_DIR"], scratch)
    folders["ZIG_GLOBAL_CACHE_DIR"] = kept or scratch
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    try:
        compiler = processes.start(arguments, env=os.environ | folders, **pipes, **systems.HERE.unseen)
    except OSError as error:
        raise ToolchainError(f"cannot start the C compiler {arguments[0]}: {error.strerror}") from error
    with compiler:
        try:
            _, messages = compiler.communicate()
        finally:
            compiler.kill()  # only if the wait was interrupted
    if compiler.returncode and _DIAGNOSTIC.search(messages):
        raise CodeRejected(
            f"the C compiler {arguments[0]} rejected the generated code. This is a bug in onnxkiln:"
            f" please report it, and use engine='numpy' meanwhile.\n{messages[:2000]}"
        )
    if compiler.returncode:
        raise ToolchainError(f"the C compiler {arguments[0]} failed:\n{messages[:2000]}")
