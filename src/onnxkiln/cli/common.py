"""What the subcommands share."""

import json
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import click

import onnxkiln
from onnxkiln.cli import inputs
from onnxkiln.session import ENGINES
from onnxkiln.writing import printable

PATH = click.Path(path_type=Path, readable=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
engine_option = click.option("--engine", type=click.Choice(ENGINES), default="auto", show_default=True)
threads_option = click.option(
    "--threads", type=click.IntRange(0, 1024), default=0, metavar="N", help="0 for one on each core."
)

_OPTIONS = [
    click.argument("model", type=PATH),
    click.option(
        "--input",
        "files",
        multiple=True,
        metavar="[NAME=]FILE",
        help="A .npy or ONNX .pb file for one input, or a .npz for several. Repeatable.",
    ),
    click.option("--random", is_flag=True, help="Make up the inputs that are not given."),
    click.option(
        "--dim", "dims", multiple=True, metavar="NAME=N", help="A length for --random; others are 1."
    ),
    click.option(
        "--seed", type=click.IntRange(min=0), metavar="N", help="The seed for --random; 0 by default."
    ),
    engine_option,
    threads_option,
]


def running(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that `opened` takes."""
    return reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), command)


def opened(
    model: Path,
    files: Sequence[str],
    random: bool,
    dims: Sequence[str],
    seed: int | None,
    engine: str,
    threads: int,
) -> tuple[onnxkiln.InferenceSession, dict[str, Any]]:
    if not random and (dims or seed is not None):
        raise click.UsageError("--dim and --seed have no effect without --random")
    options = onnxkiln.SessionOptions(intra_op_num_threads=threads)
    session = onnxkiln.InferenceSession(model, options, engine=engine)
    feeds = inputs.from_files(files, [x.name for x in session.get_inputs()])
    return session, feeds | (inputs.made_up(model, feeds, dims, seed or 0) if random else {})


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def echo(text: object) -> None:
    for line in str(text).split("\n"):
        click.echo(one_line(line))


def echo_json(data: object) -> None:
    click.echo(json.dumps(data, indent=1, allow_nan=False))
