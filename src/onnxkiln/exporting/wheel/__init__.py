"""A model as a wheel that needs only NumPy: the C export for several CPU levels, called as a session's is."""

from concurrent.futures import ThreadPoolExecutor

from onnxkiln.errors import InputError
from onnxkiln.exporting.choices import Choices
from onnxkiln.exporting.verification import Check
from onnxkiln.exporting.wheel import archive, building, verification
from onnxkiln.exporting.wheel.systems import System
from onnxkiln.frontend.graph import Graph
from onnxkiln.ort.options import usable_cores


def render(graph: Graph, choices: Choices, check: Check | None) -> dict[str, bytes]:
    """The wheel's file name and contents."""
    _refuse_options_for_c(choices)
    archive.check_name(choices.name)
    system = System.of(choices.platform)
    with ThreadPoolExecutor(usable_cores()) as compilers:
        try:
            wheel = building.build(graph, choices, system, compilers)
        except BaseException:
            compilers.shutdown(cancel_futures=True)
            raise
    if check is not None:
        verification.verify(wheel, graph, choices, check)
    return archive.render(choices.name, system.tag, wheel.files())


def _refuse_options_for_c(choices: Choices) -> None:
    reasons = {
        "--harness": choices.harness and "is called from Python",
        "--single-header": choices.single_header and "has no header",
        "--library": choices.library is not None and "has its own libraries",
        "--weights": choices.weights != "auto" and "always keeps its weights in a file",
        "--threads": choices.threads > 1 and "gets its threads from SessionOptions, when it runs",
        "--capacity": choices.capacity is not None and "lets a stream grow up to its memory_limit",
    }
    for option, reason in reasons.items():
        if reason:
            raise InputError(f"{option} is for C; a wheel {reason}")
