"""The C compiler: the `ziglang` wheel's Clang, or the one that `ONNXKILN_CC` names."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln.errors import ToolchainError
from onnxkiln.ort.options import usable_cores
from onnxkiln.runtime.jit import processes

# No -ffast-math: NaN, infinity and rounding must behave as they do in NumPy.
FLAGS = ["-std=c11", "-O2", "-g0", "-fPIC", "-fno-math-errno", "-fwrapv", "-fomit-frame-pointer"]
_LINK_FLAGS = ["-shared", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]


_DIAGNOSTIC = re.compile(r"\.c:\d+:\d+: error: |undefined (symbol|reference)")
"""A missing header is a `fatal error`, and a full disk or a bad flag has no place in the source."""


class CodeRejected(ToolchainError):
    """A compiler that works has refused the generated C. That is a bug, which no fallback may hide."""


def command() -> list[str]:
    """The compiler with its flags."""
    if os.name != "posix":
        raise ToolchainError("the native engine needs Linux or another POSIX system")
    native = "-march=native" if os.uname().machine == "x86_64" else "-mcpu=native"
    flags = [*FLAGS, native]
    try:
        chosen = shlex.split(os.environ.get("ONNXKILN_CC", ""))
    except ValueError as error:
        raise ToolchainError(f"cannot read ONNXKILN_CC as a command: {error}") from error
    if chosen:
        # Our flags go after words such as those of `ccache gcc`, and before the user's, which override them.
        words = list(takewhile(lambda word: not word.startswith("-"), chosen[1:]))
        return [shutil.which(chosen[0]) or chosen[0], *words, *flags, *chosen[1 + len(words) :]]
    # The process has the C library already, and linking against it would make zig build one.
    return [zig(), "cc", *flags, "-nostdlib", "-fno-stack-protector"]


def zig() -> str:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise ToolchainError("there is no C compiler: install the package ziglang, or set ONNXKILN_CC")
    return str(Path(package.origin).with_name("zig"))


def identity() -> str:
    """Changes whenever the compiler or its flags do, also behind a wrapper such as `ccache`."""
    program, *flags = command()
    try:
        wrapped = filter(None, map(shutil.which, takewhile(lambda word: not word.startswith("-"), flags)))
        statuses = [os.stat(path) for path in (program, *(wrapped if "ONNXKILN_CC" in os.environ else ()))]
    except OSError as error:
        raise ToolchainError(f"cannot find the C compiler {program}: {error.strerror}") from error
    return f"{program} {[(status.st_size, status.st_mtime_ns) for status in statuses]} {flags}"


def build(sources: Sequence[Path], library: Path) -> None:
    """Compile the sources side by side, with a progress bar on a terminal, and link them."""
    from concurrent.futures import ThreadPoolExecutor, as_completed

    from onnxkiln.base.progress import Progress

    with TemporaryDirectory(dir=library.parent) as scratch, ThreadPoolExecutor(usable_cores()) as pool:
        objects = [Path(scratch, f"{number}.o") for number in range(len(sources))]
        steps: list[list[str | Path]] = [
            ["-c", source, "-o", target] for source, target in zip(sources, objects)
        ]
        if len(sources) == 1:
            steps = [[*_LINK_FLAGS, *sources, "-o", library]]
        jobs = [pool.submit(run, [*command(), *step], scratch) for step in steps]
        with Progress("onnxkiln: compiling", len(jobs), "file") as progress:
            for job in as_completed(jobs):
                job.result()
                progress.update()
        if len(sources) > 1:
            run([*command(), *_LINK_FLAGS, *objects, "-o", library], scratch)


def run(arguments: Sequence[str | Path], scratch: str, kept: str | None = None) -> None:
    """Run a compiler. What it makes from the sources goes in `scratch`, and zig's own libraries in `kept`."""
    folders = {"TMPDIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch, "ZIG_GLOBAL_CACHE_DIR": kept or scratch}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    try:
        compiler = processes.start(arguments, env=os.environ | folders, **pipes)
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
