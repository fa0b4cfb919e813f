"""What differs between operating systems in making, loading and guarding a library."""

import ctypes
import os
import shlex
import stat
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from onnxkiln.base import cpu
from onnxkiln.runtime.jit.instructions import InstructionSet


class Posix:
    """Linux, and what the other systems have in common with it."""

    suffix, zig_file = ".so", "zig"
    deletes_loaded_files = True
    links_while_compiling = True
    """Whether the bundled compiler makes a library from a source in one call."""
    shared_folder_mode = 0o755
    detached: ClassVar[dict[str, Any]] = {"start_new_session": True}
    """For a process that must outlive this one, and not get its Ctrl-C."""
    unseen: ClassVar[dict[str, Any]] = {}
    """For a process that must not open a window."""

    def split_command(self, text: str) -> list[str]:
        return shlex.split(text)

    def bundled_compiler(self, zig: str, instructions: InstructionSet) -> list[str]:
        """The process has the C library already, and linking against it would make zig build one."""
        return [zig, "cc", f"-mcpu={instructions.zig_name}", "-nostdlib", "-fno-stack-protector"]

    def link(self, compiler: list[str], inputs: Sequence[Path], library: Path) -> list[str | Path]:
        """For GCC or Clang."""
        return [*compiler, "-shared", *inputs, "-o", library]

    def bundled_link(self, compiler: list[str], inputs: Sequence[Path], library: Path) -> list[str | Path]:
        return self.link(compiler, inputs, library)

    def unload(self, handle: int, path: str) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))  # which ctypes never does

    def sweeper(self, folder: str) -> list[str] | None:
        """A command that removes the folder if its input ends with no line. Compilers may go on writing."""
        script = 'read -r line || for pause in 1 2 4 8 16 32 64 0; do rm -rf -- "$0"; sleep $pause; done'
        return ["/bin/sh", "-c", script, folder]

    def exposure(self, status: os.stat_result) -> str | None:
        """Why somebody untrusted could change a file. Whoever owns onnxkiln's code can run any already."""
        if status.st_uid not in (0, os.geteuid(), os.stat(__file__).st_uid):
            return f"belongs to user {status.st_uid}, who is not this user, root or the owner of onnxkiln"
        return "can be written to by others" if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


class MacOS(Posix):
    suffix = ".dylib"

    def bundled_compiler(self, zig: str, instructions: InstructionSet) -> list[str]:
        """With a target named, zig uses its own headers and does not look for Xcode's."""
        return [*super().bundled_compiler(zig, instructions), "-target", f"{cpu.architecture()}-macos"]

    def link(self, compiler: list[str], inputs: Sequence[Path], library: Path) -> list[str | Path]:
        """The loader refuses a library that does not name libSystem. Python's symbols are in the process."""
        return [*super().link(compiler, inputs, library), "-lSystem", "-undefined", "dynamic_lookup"]


class Windows(Posix):
    """A library names the DLL of each of its imports, and a loaded or mapped file cannot be deleted."""

    suffix, zig_file = ".dll", "zig.exe"
    deletes_loaded_files = False
    links_while_compiling = False
    shared_folder_mode = 0o700
    """Any other mode inherits the parent's access list, which may let every user write."""
    unseen: ClassVar[dict[str, Any]] = {"creationflags": getattr(subprocess, "CREATE_NO_WINDOW", 0)}
    detached = unseen
    """It gets a console of its own."""

    _SWEEP = """import os, shutil, sys, time
for pause in () if sys.stdin.readline() else (0.1, 1, 2, 4, 8, 16, 32, 64):
    if os.path.exists(sys.argv[1]):
        time.sleep(pause)
        shutil.rmtree(sys.argv[1], ignore_errors=True)"""

    def split_command(self, text: str) -> list[str]:
        return shlex.split(text.replace("\\", "\\\\"))

    def bundled_compiler(self, zig: str, instructions: InstructionSet) -> list[str]:
        """Plain Clang, since `zig cc` would first build MinGW's start-up code, which is not needed."""
        headers = Path(zig).with_name("lib")
        return [
            *(zig, "clang", f"--target={cpu.architecture()}-windows-gnu", *instructions.flags, "-nostdinc"),
            *(f"-isystem{headers / folder}" for folder in ("include", "libc/include/any-windows-any")),
            *("-D__MSVCRT_VERSION__=0xE00", "-D__CRT__NO_INLINE", "-fno-stack-protector"),
            *("-fno-builtin-sin", "-fno-builtin-sinf"),  # or it may call `sincos`, which Windows lacks
            *("-include", str(Path(__file__).with_name("windows.h"))),
        ]

    def link(self, compiler: list[str], inputs: Sequence[Path], library: Path) -> list[str | Path]:
        return [*super().link(compiler, inputs, library), "-static", self._path_of(ctypes.pythonapi)]

    def bundled_link(self, compiler: list[str], inputs: Sequence[Path], library: Path) -> list[str | Path]:
        """In its MinGW mode the linker reads a DLL itself, and needs no import library."""
        imported = [*map(ctypes.CDLL, ("ucrtbase", "kernel32", "ntdll")), ctypes.pythonapi]
        return [
            *(compiler[0], "lld-link", "-lldmingw", "-dll", "-noentry", "-export-all-symbols"),
            "-runtime-pseudo-reloc:no",  # only start-up code could apply one
            "-alternatename:___chkstk_ms=__chkstk",  # MinGW's name for the stack probe
            f"-out:{library}",
            *inputs,
            *map(self._path_of, imported),
        ]

    def unload(self, handle: int, path: str) -> None:
        ctypes.CDLL("kernel32").FreeLibrary(ctypes.c_void_p(handle))
        with suppress(OSError):  # a virus scanner has it open; the sweeper will come
            os.remove(path)

    def sweeper(self, folder: str) -> list[str] | None:
        """In an application that embeds Python, the executable is the application."""
        python = Path(getattr(sys, "_base_executable", None) or sys.executable or "")
        is_python = python.name.lower().startswith("python") and not getattr(sys, "frozen", False)
        return [str(python), "-I", "-S", "-c", self._SWEEP, folder] if is_python else None

    def exposure(self, status: os.stat_result) -> str | None:
        """Access lists are not examined. The folders that onnxkiln makes are private."""
        return None

    def _path_of(self, loaded: ctypes.CDLL) -> str:
        path = ctypes.create_unicode_buffer(1 << 15)
        ctypes.CDLL("kernel32").GetModuleFileNameW(ctypes.c_void_p(loaded._handle), path, len(path))
        return str(path.value)


HERE: Posix = {"darwin": MacOS, "win32": Windows}.get(sys.platform, Posix)()
