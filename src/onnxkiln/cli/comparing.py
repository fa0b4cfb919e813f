"""`onnxkiln compare`."""

import sys
from pathlib import Path
from typing import Any

import click

from onnxkiln.base.differences import TOLERANCE
from onnxkiln.cli.common import PATH, echo, echo_json, json_option
from onnxkiln.cli.trial import Trial, trial_options
from onnxkiln.tools.comparison import compare
from onnxkiln.tools.comparison.sides import SIDES


@click.command("compare")
@trial_options
@click.argument("other", type=PATH, required=False)
@click.option(
    "--against",
    type=click.Choice(list(SIDES)),
    help="How to run the reference. By default numpy, or with OTHER the same engine.",
)
@click.option(
    "--tolerance",
    type=float,
    default=TOLERANCE,
    show_default=True,
    help="The error allowed, as a share of each value's largest magnitude.",
)
@json_option
def command(other: Path | None, against: str | None, tolerance: float, as_json: bool, **options: Any) -> None:
    """Compare MODEL with OTHER, or with itself run another way.

    The exit status is 0 if the outputs agree, 2 if they differ, and 1 after a failure.
    """
    trial = Trial(**options)
    feeds = trial.feeds([port.name for port in trial.source.graph.inputs])
    comparison = compare(
        trial.source,
        feeds,
        other,
        engine=trial.engine,
        against=against,
        tolerance=tolerance,
        threads=trial.threads,
    )
    if as_json:
        echo_json(comparison.to_dict())
    else:
        echo(comparison)
    if not comparison.agree:
        sys.exit(2)
