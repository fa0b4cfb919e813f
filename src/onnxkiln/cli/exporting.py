"""`onnxkiln compile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import onnxkiln
from onnxkiln.cli import inputs
from onnxkiln.cli.common import PATH, dim_option, input_option
from onnxkiln.exporting.choices import LANGUAGES, LIBRARIES, MOST_THREADS, WEIGHTS
from onnxkiln.exporting.platforms import Platform
from onnxkiln.frontend.fixing import with_constants, with_lengths
from onnxkiln.frontend.graph import Graph
from onnxkiln.frontend.source import Source
from onnxkiln.tools.stages import STAGES, compile_in_stages


@click.command("compile")
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="DIR", help="The folder to write to.")
@click.option("--to", type=click.Choice(LANGUAGES), default="c", help="python is for reading and debugging.")
@click.option("--name", help="The prefix of files and functions; by default the model file's name.")
@click.option("--harness", is_flag=True, help="Add a program that runs the model on .npy files.")
@dim_option("Fix a length. Repeatable.")
@click.option("--constant", "constants", multiple=True, metavar="NAME=FILE", help="Fix an input. Repeatable.")
@click.option("--target", help="A kind of CPU, such as avx512, or a platform, such as aarch64-linux-gnu.")
@click.option(
    "--library", type=click.Choice(LIBRARIES), is_flag=False, flag_value="static", help="Also build one."
)
@click.option("--single-header", is_flag=True, help="Put all the code into NAME.h.")
@click.option(
    "--weights", type=click.Choice(WEIGHTS), default="auto", help="By default, embedded up to 1 MiB."
)
@click.option("--threads", type=click.IntRange(1, MOST_THREADS), default=1, metavar="N", help="For each run.")
@click.option("--verify", is_flag=True, help="Build the export, and compare it with the NumPy engine.")
@input_option("For --verify; others are made up.")
@click.option(
    "--tolerance", type=float, metavar="X", help="For --verify: of the largest value; 0.001 by default."
)
@click.option("--emit", "stage", type=click.Choice(STAGES), help="Print a stage of the compiler instead.")
@click.option("--time-passes", is_flag=True, help="Print the time of each stage instead.")
def command(
    model: Path,
    output: Path | None,
    stage: str | None,
    time_passes: bool,
    dims: Sequence[str],
    constants: Sequence[str],
    verify: bool,
    files: Sequence[str],
    **options: Any,
) -> None:
    """Export MODEL as standalone C and C++, or as a Python module."""
    if not verify and (files or options["tolerance"] is not None):
        raise click.UsageError("--input and --tolerance have no effect without --verify")
    if (output is None) != (stage is not None or time_passes):
        raise click.UsageError("give either -o, or else --emit or --time-passes, which write no files")
    source = Source.of(model)
    names = [port.name for port in source.graph.inputs]
    fixed = inputs.from_files(constants, names)
    feeds = inputs.from_files(files, [name for name in names if name not in fixed])
    lengths = inputs.lengths(dims)
    if output is None:
        graph = with_constants(with_lengths(source.graph, lengths), fixed)
        _show_stages(graph, stage, time_passes, options["target"])
        return
    paths = onnxkiln.export(source, output, dims=lengths, constants=fixed, verify=verify and feeds, **options)
    for path in paths:
        click.echo(path)
    if verify:
        click.echo("verified against the NumPy engine", err=True)


def _show_stages(graph: Graph, wanted: str | None, timed: bool, target: str | None) -> None:
    for stage in compile_in_stages(graph, Platform.named(target).target):
        if timed:
            click.echo(f"{stage.name:10}{stage.seconds * 1000:10.1f} ms", err=wanted is not None)
        if stage.name == wanted:
            click.echo(stage.text(), nl=False)
            if not timed:
                break
