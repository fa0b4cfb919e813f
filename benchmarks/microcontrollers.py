"""Count the flash, RAM and instructions of an int8 keyword spotter on Cortex-M cores, as a Markdown table.

Each runs in QEMU, and its outputs are checked against onnxruntime's. Needs `qemu-system-arm` and the
`dev` extra.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from exporting.boards import BOARDS, keyword_spotter, run_on_board
from support import by_onnxruntime

TOLERANCE = 0.01
"""Of an output's largest value: about one step of its codes."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=[*BOARDS, "arm-none-eabi:cortex-m4"])
    parser.add_argument("--float", action="store_true", help="leave the model in float32")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    network = keyword_spotter(quantised=not arguments.float)
    feeds = network.feeds(9)
    print("| Target | Flash | RAM | Workspace | Stack | Instructions |\n|---|--:|--:|--:|--:|--:|")
    for target in arguments.targets:
        with tempfile.TemporaryDirectory() as folder:
            run = run_on_board(network.proto, feeds, target, Path(folder))
        for found, expected in zip(run.outputs, by_onnxruntime(network.proto, feeds)):
            if not np.allclose(found, expected, 0, TOLERANCE * np.abs(expected).max()):
                sys.exit(f"{target} gives {found}; expected {expected}")
        sizes = " | ".join(f"{size:,}" for size in (run.flash, run.ram, run.workspace, run.stack))
        print(f"| `{target}` | {sizes} | {run.instructions / 1e6:.2f} M |", flush=True)
    print("\nIn bytes. Flash is the whole firmware. RAM is the workspace, the stack and the context.")


if __name__ == "__main__":
    main()
