"""Compare each level of a wheel with the NumPy engine, through the package, in a process of its own."""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln.errors import InputError, OperandError, VerificationError
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.platforms import Platform
from onnxkiln.exporting.programs import ExportedPort, Programs, compile_export
from onnxkiln.exporting.references import Calls
from onnxkiln.exporting.verification import Check
from onnxkiln.exporting.wheel import linking
from onnxkiln.exporting.wheel.building import Wheel
from onnxkiln.exporting.wheel.runtime.contents import RUN
from onnxkiln.exporting.wheel.runtime.package import LEVEL_VARIABLE
from onnxkiln.exporting.wheel.systems import System
from onnxkiln.frontend.graph import Graph
from onnxkiln.ort.options import usable_cores
from onnxkiln.runtime.jit.transient import transient_folder


def verify(wheel: Wheel, graph: Graph, choices: Choices, check: Check) -> None:
    here, plain = System.of(Platform.named(None)), wheel.fastest[RUN].programs
    streamed = compile_export(graph, choices, plain.target) if choices.has_state else None
    usable = _ask(wheel, "", None) if wheel.system.tag == here.tag else []
    for level in wheel.builds:
        subject = (wheel, level) if level in usable else (_stand_in(wheel, level, here), "")
        try:
            for programs in filter(None, (streamed, plain)):
                check.compare(graph, programs, partial(_results, *subject, programs))
        except VerificationError as error:
            raise VerificationError(f"in the wheel's code for {level}, {error}") from None
        except (InputError, OperandError) as error:
            if streamed is None or programs is streamed:
                raise
            warnings.warn(
                f"only the stream was verified, as its inputs do not suit `run`: {error}", stacklevel=4
            )


def _stand_in(wheel: Wheel, level: str, here: System) -> Wheel:
    """For a level that cannot run here: its C and its weights, compiled for this machine."""
    with ThreadPoolExecutor(usable_cores()) as compilers:
        builds = {
            name: replace(build, library=compilers.submit(linking.link_export, here, "native", build.sources))
            for name, build in wheel.builds[level].items()
        }
        bridge = wheel.bridge if wheel.system.tag == here.tag else compilers.submit(linking.link_bridge, here)
    *_, least = here.levels
    return replace(wheel, system=here, builds={least: builds}, bridge=bridge)


def _results(wheel: Wheel, level: str, programs: Programs, calls: Calls) -> Calls:
    feeds = [{x.name: value for x, value in zip(programs.inputs, inputs)} for inputs in calls]
    results = _ask(wheel, level, (programs.state is not None, [y.name for y in programs.outputs], feeds))
    return [list(map(_as_array, outputs, programs.outputs)) for outputs in results]


def _as_array(result: Any, y: ExportedPort) -> Any:
    if y.labels is None:
        return result
    return np.array([[row[key] for key in y.labels] for row in result], y.type).reshape(-1, len(y.labels))


def _ask(wheel: Wheel, level: str, request: Sequence[Any] | None) -> Any:
    """See `trial.py.in`."""
    script = resources.files(__package__).joinpath("trial.py.in").read_text("utf-8")
    with transient_folder() as folder:
        for name, contents in wheel.files().items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        (exchange := folder / "exchange.pickle").write_bytes(pickle.dumps(request))
        command = [sys.executable, "-P", "-c", script, str(folder), wheel.name, str(exchange)]
        done = subprocess.run(command, env=os.environ | {LEVEL_VARIABLE: level}, capture_output=True)
        if done.returncode:
            *_, reason = [f"status {done.returncode}", *done.stderr.decode(errors="replace").splitlines()]
            raise VerificationError(f"the export failed: {reason}")
        return pickle.loads(exchange.read_bytes())
