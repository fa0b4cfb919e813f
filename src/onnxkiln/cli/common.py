"""The options that several subcommands have, and how they all print."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import click

from onnxkiln.base.writing import printable
from onnxkiln.session import ENGINES

Decorator: TypeAlias = Callable[[Callable[..., None]], Callable[..., None]]

PATH = click.Path(path_type=Path, readable=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
engine_option = click.option("--engine", type=click.Choice(ENGINES), default="auto", show_default=True)
threads_option = click.option(
    "--threads", type=click.IntRange(0, 1024), default=0, metavar="N", help="0 for one on each core."
)


def dim_option(purpose: str) -> Decorator:
    return click.option("--dim", "dims", multiple=True, metavar="NAME=N", help=purpose)


def input_option(purpose: str) -> Decorator:
    return click.option("--input", "files", multiple=True, metavar="[NAME=]FILE", help=purpose)


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def echo(text: object) -> None:
    for line in str(text).split("\n"):
        click.echo(one_line(line))


def echo_json(data: object) -> None:
    click.echo(json.dumps(data, indent=1, allow_nan=False))
