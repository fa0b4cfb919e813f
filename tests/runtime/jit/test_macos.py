"""All that a Mac with Apple's silicon would compile is built for one, and examined. None of it is run."""

import ctypes
import os
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from exporting import test_toolchains

import onnxkiln
from onnxkiln.base import cpu
from onnxkiln.compiler import target
from onnxkiln.frontend.source import read_graph
from onnxkiln.runtime import building
from onnxkiln.runtime.jit import library, systems, toolchain
from onnxkiln.runtime.jit.weights import WeightStore
from onnxkiln.runtime.plan import plan_execution

ARM64, DYLIB = 0x0100000C, 6
SYMBOLS, LOAD_DYLIB, SIGNATURE = 0x2, 0xC, 0x1D
M1_PRO = {
    "machdep.cpu.brand_string": b"Apple M1 Pro\0",
    "hw.perflevel0.logicalcpu": struct.pack("i", 8),
    "hw.perflevel0.l1dcachesize": struct.pack("i", 128 << 10),
    "hw.perflevel0.l2cachesize": struct.pack("i", 12 << 20),
    "hw.l2cachesize": struct.pack("q", 4 << 20),
}
INTEL = {"machdep.cpu.brand_string": b"Intel(R) Core(TM) i7\0", "hw.l2cachesize": struct.pack("q", 256 << 10)}


def symbols_of(contents):
    """The exported and the imported ones, of a library that the loader would accept."""
    magic, kind, _, form, count = struct.unpack_from("<5I", contents)
    assert (magic, kind, form) == (0xFEEDFACF, ARM64, DYLIB)
    commands, at = {}, 32
    for _ in range(count):
        command, size = struct.unpack_from("<2I", contents, at)
        commands[command], at = contents[at + 8 : at + size], at + size
    assert SIGNATURE in commands
    assert b"/usr/lib/libSystem.B.dylib" in commands[LOAD_DYLIB]
    table, count, names, _ = struct.unpack("<4I", commands[SYMBOLS])
    exported, imported = set(), set()
    for name, flags in struct.iter_unpack("<IB11x", contents[table : table + 16 * count]):
        if flags & 1:
            text = contents[names + name : contents.index(0, names + name)].decode()
            (exported if flags & 0xE else imported).add(text.removeprefix("_"))
    return exported, imported


def lacking_in_libsystem(imported):
    stub = Path(toolchain.zig()).with_name("lib") / "libc/darwin/libSystem.tbd"
    words = set(stub.read_text().replace(",", " ").replace("'", " ").split())
    return {name for name in imported if words.isdisjoint([name, f"_{name}"])}


@pytest.fixture
def on_a_mac(monkeypatch):
    monkeypatch.delenv("ONNXKILN_CC", raising=False)
    monkeypatch.setattr(systems, "HERE", systems.MacOS())
    monkeypatch.setattr(cpu, "features", lambda: ("NEON", "ASIMD", "ASIMDDP"))
    monkeypatch.setattr(building, "this_machine", lambda: target.NEON_DOT)


def test_the_bridge_and_its_pool_need_only_python_and_libsystem(on_a_mac):
    exported, imported = symbols_of(library._bridge_code.__wrapped__())
    assert {"kiln_start", "kiln_bind", "kiln_close", "kiln_forked", "kiln_dictionaries"} <= exported
    assert {"pthread_create", "pthread_sigmask", "PyDict_Type"} <= imported
    assert all(hasattr(ctypes.pythonapi, name) for name in lacking_in_libsystem(imported))


def test_a_models_library_needs_only_libsystem(on_a_mac):
    plan = plan_execution(read_graph(test_toolchains.everything()[0]))
    (built,) = building.Builder(WeightStore(), "process").build(plan, ("x", "q")).libraries()
    exported, imported = symbols_of(built.binary.contents)
    assert {"kiln_model", "kiln_model_release"} <= exported
    assert lacking_in_libsystem(imported) == set()
    assert built.binary.needs == {"ASIMD", "ASIMDDP"}


def test_an_export_with_threads_links(tmp_path):
    options = {"target": "aarch64-macos", "library": "shared", "threads": 2}
    onnxkiln.export(test_toolchains.EXAMPLES / "digits.onnx", tmp_path, **options)
    exported, imported = symbols_of((tmp_path / "libdigits.dylib").read_bytes())
    assert {"digits_init", "digits_plan", "digits_run", "digits_release"} <= exported
    assert "pthread_create" in imported
    assert lacking_in_libsystem(imported) == set()


@pytest.mark.parametrize(
    ("values", "cores", "caches"), [(M1_PRO, 8, {1: 128 << 10, 2: 12 << 20}), (INTEL, 10, {2: 256 << 10})]
)
def test_a_mac_is_described_by_its_fastest_cores(monkeypatch, values, cores, caches):
    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform="darwin", byteorder=sys.byteorder))
    monkeypatch.setattr(cpu, "_sysctl", lambda name: values.get(name, b""))
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    assert cpu.usable_cores() == cores
    assert cpu.cache_bytes.__wrapped__() == caches
    assert cpu._description.__wrapped__().encode() + b"\0" == values["machdep.cpu.brand_string"]
