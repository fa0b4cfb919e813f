"""Exports for Cortex-M are linked into a bare firmware, and run on QEMU's boards."""

import re
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from exporting.building import succeed
from onnxruntime_tools import static
from small_networks import _Builder
from support import by_onnxruntime, program

import onnxkiln
from onnxkiln.exporting import libraries
from onnxkiln.exporting.platforms import Platform
from onnxkiln.runtime.jit import toolchain
from onnxkiln.runtime.jit.cache import toolchain_folder

BOARDS = {
    "cortex-m0": ("microbit", 0, 0x20000000, 16 << 10),
    "cortex-m3": ("mps2-an385", 0, 0x20000000, 4 << 20),
    "cortex-m4": ("mps2-an386", 0, 0x20000000, 4 << 20),
    "cortex-m7": ("mps2-an500", 0, 0x20000000, 4 << 20),
    "cortex-m33": ("mps2-an505", 0x10000000, 0x38000000, 2 << 20),
    "cortex-m55": ("mps3-an547", 0, 0x20000000, 512 << 10),
}
"""Each core's machine, where its flash and its RAM start, and the size of the RAM."""
LAYOUT = """
    ENTRY(reset)
    SECTIONS {{
      .text {} : {{ KEEP(*(.vectors)) *(.text*) *(.rodata*) }}
      .bss {} (NOLOAD) : {{ *(.bss*) . = ALIGN(8); free_start = .; }}
      stack_top = ADDR(.bss) + {};
      /DISCARD/ : {{ *(.ARM.exidx*) *(.ARM.extab*) }}
    }}"""
CALIBRATION = 1_000_000


@dataclass(frozen=True)
class Run:
    outputs: list
    instructions: int
    flash: int
    """All of the firmware."""
    stack: int
    workspace: int
    context: int
    declared_stack: int

    @property
    def ram(self):
        """Besides the inputs and outputs."""
        return self.stack + self.workspace + self.context


def run_on_board(proto, feeds, target, folder):
    qemu, (machine, *memory) = program("qemu-system-arm"), BOARDS[target.rpartition(":")[2]]
    onnxkiln.export(proto, folder, name="net", target=target, library="static")
    (folder / "layout.ld").write_text(LAYOUT.format(*memory))
    compiler, source = libraries.compiler_for(Platform.named(target)), Path(__file__).with_name("firmware.c")
    links = [f"-Wl,-T,{folder / 'layout.ld'}", "-Wl,--gc-sections", "-o", folder / "firmware"]
    with toolchain_folder() as kept:
        toolchain.run(
            [*compiler, "-Os", "-g", f"-I{folder}", source, folder / "libnet.a", *links], str(folder), kept
        )

    like = by_onnxruntime(proto, feeds)
    given = [
        struct.pack("<I16q", x.nbytes, *(*x.shape, *[0] * 16)[:16]) + x.tobytes() for x in feeds.values()
    ]
    (folder / "in").write_bytes(b"".join([*given, *(struct.pack("<I", y.nbytes) for y in like)]))
    options = "-display none -serial none -monitor none -semihosting -icount shift=0 -kernel firmware"
    succeed(qemu, "-machine", machine, *options.split(), cwd=folder, timeout=120)
    with (folder / "out").open("rb") as file:
        ticks, calibration, *sizes = struct.unpack("<5I", file.read(20))
        outputs = [np.frombuffer(file.read(y.nbytes), y.dtype).reshape(y.shape) for y in like]
    declared = re.search(r"#define net_STACK_SIZE (\d+)", (folder / "net.h").read_text())
    return Run(
        outputs,
        ticks * CALIBRATION // calibration,
        _loaded_bytes(folder / "firmware"),
        *sizes,
        int(declared[1]),
    )


def _loaded_bytes(path):
    """The sum of the ELF file's loadable segments."""
    elf = path.read_bytes()
    (start,), (size, count) = struct.unpack_from("<I", elf, 28), struct.unpack_from("<HH", elf, 42)
    segments = (struct.unpack_from("<5I", elf, start + i * size) for i in range(count))
    return sum(stored for kind, *_, stored in segments if kind == 1)


@cache
def keyword_spotter(quantised=True):
    """The DS-CNN of MLPerf Tiny, with random weights: 49 frames of 10 coefficients give 12 probabilities."""
    b = _Builder()
    x = b.Relu(b.Conv("x", b.random(64, 1, 10, 4, depth=20), b.random(64), strides=[2, 2], pads=[4, 1, 5, 1]))
    for _ in range(4):
        x = b.Relu(b.conv(b.Relu(b.conv(x, 64, 64, 3, group=64)), 64, 64, 1))
    logits = b.Gemm(b.Flatten(b.GlobalAveragePool(x)), b.random(12, 64, depth=64), b.random(12), transB=1)

    def feeds(seed):
        return {"x": np.random.default_rng(seed).standard_normal((1, 1, 49, 10), np.float32)}

    network = b.network(feeds, None, [b.Softmax(logits, axis=1), logits], 21)
    return static(network, activations="QInt8", per_channel=True) if quantised else network
