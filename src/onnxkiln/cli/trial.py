"""A model with its feeds, as `run`, `profile`, `bench` and `compare` are given them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import click

from onnxkiln.cli import inputs
from onnxkiln.cli.common import PATH, dim_option, engine_option, input_option, threads_option
from onnxkiln.frontend.source import Source
from onnxkiln.ort.options import SessionOptions
from onnxkiln.session import InferenceSession

_OPTIONS = [
    click.argument("model", type=PATH),
    input_option("A .npy or ONNX .pb file for one input, or a .npz for several. Repeatable."),
    click.option("--random", is_flag=True, help="Make up the inputs that are not given."),
    dim_option("A length for --random; others are 1."),
    click.option(
        "--seed", type=click.IntRange(min=0), metavar="N", help="The seed for --random; 0 by default."
    ),
    engine_option,
    threads_option,
]


def trial_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of a `Trial`."""
    return reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), command)


@dataclass(frozen=True)
class Trial:
    model: Path
    files: Sequence[str]
    random: bool
    dims: Sequence[str]
    seed: int | None
    engine: str
    threads: int

    def __post_init__(self) -> None:
        if not self.random and (self.dims or self.seed is not None):
            raise click.UsageError("--dim and --seed have no effect without --random")

    @cached_property
    def source(self) -> Source:
        return Source.of(self.model)

    def opened(self) -> tuple[InferenceSession, dict[str, Any]]:
        """The inputs' names come from the session, so that a cached model need not be parsed."""
        options = SessionOptions(intra_op_num_threads=self.threads)
        session = InferenceSession(self.source, options, engine=self.engine)
        feeds = self.feeds(names := [x.name for x in session.get_inputs()])
        for x in session.get_inputs() if feeds.keys() <= set(names) else ():  # a wrong name is reported first
            if x.name not in feeds and not (x.type or "").startswith("optional"):
                raise click.UsageError(
                    f"the input '{x.name}' is missing; give --input NAME=FILE, or --random"
                )
        return session, feeds

    def feeds(self, names: Sequence[str]) -> dict[str, Any]:
        given = inputs.from_files(self.files, names)
        return given | inputs.made_up(self.source, given, self.dims, self.seed or 0) if self.random else given
