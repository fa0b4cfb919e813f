"""`onnxkiln compile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import click

import onnxkiln
from onnxkiln.cli import inputs
from onnxkiln.cli.common import PATH, dim_option, input_option
from onnxkiln.errors import InputError
from onnxkiln.exporting.choices import LANGUAGES, LIBRARIES, MOST_STEPS, MOST_THREADS, WEIGHTS, Choices
from onnxkiln.exporting.platforms import Platform
from onnxkiln.exporting.state import ExportedStream, request_for
from onnxkiln.frontend.fixing import with_constants, with_lengths
from onnxkiln.frontend.graph import Graph
from onnxkiln.frontend.source import Source
from onnxkiln.tools.stages import STAGES, compile_in_stages

_STEPS = click.IntRange(1, MOST_STEPS)


@click.command("compile")
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="DIR", help="The folder to write to.")
@click.option(
    "--to", type=click.Choice(LANGUAGES), default="c", help="The form; c by default. python is for debugging."
)
@click.option("--name", help="The prefix of files and functions; by default the model file's name.")
@click.option("--harness", is_flag=True, help="Add a program that runs the model on .npy files.")
@dim_option("Fix a length. Repeatable.")
@click.option("--constant", "constants", multiple=True, metavar="NAME=FILE", help="Fix an input. Repeatable.")
@click.option(
    "--carry",
    multiple=True,
    metavar="INPUT=OUTPUT",
    help="Keep state. Repeatable; auto pairs the usual names.",
)
@click.option("--along", multiple=True, metavar="INPUT:AXIS", help="Take a signal in blocks. Repeatable.")
@click.option("--initial", multiple=True, metavar="NAME=FILE", help="A carried value's first. Repeatable.")
@click.option(
    "--capacity", type=_STEPS, metavar="N", help="The most steps in a cache or a block: no heap then."
)
@click.option("--block", type=_STEPS, metavar="N", help="For --along: the length of every block.")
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
    carry: Sequence[str],
    along: Sequence[str],
    initial: Sequence[str],
    verify: bool,
    files: Sequence[str],
    **options: Any,
) -> None:
    """Export MODEL as standalone C and C++, a wheel, WebAssembly, or a Python module."""
    if not verify and (files or options["tolerance"] is not None):
        raise click.UsageError("--input and --tolerance have no effect without --verify")
    if (output is None) != (stage is not None or time_passes):
        raise click.UsageError("give either -o, or else --emit or --time-passes, which write no files")
    if output is None:
        _refuse_options_for_files(click.get_current_context())
    source = Source.of(model)
    names = [port.name for port in source.graph.inputs]
    fixed = inputs.from_files(constants, names)
    lengths = inputs.lengths(dims)
    graph = with_constants(with_lengths(source.graph, lengths), fixed)
    pairs, axes = request_for(source.graph, graph, _pairs(carry, graph), _axes(along))
    carried = [name for name, _ in pairs]
    firsts = inputs.from_files(initial, carried)
    feeds = inputs.from_files(files, [name for name in names if name not in (*fixed, *carried)])
    if output is None:
        platform = Platform.named(options["target"])
        state = pairs, axes, firsts, options["capacity"], options["block"]
        choices = Choices("model", platform, False, False, None, "auto", 1, *state)
        graph = ExportedStream.of(graph, choices).graph() if choices.has_state else graph
        _show_stages(graph, stage, time_passes, platform)
        return
    options |= {"carry": dict(pairs) or None, "along": dict(axes) or None, "initial": firsts}
    paths = onnxkiln.export(source, output, dims=lengths, constants=fixed, verify=verify and feeds, **options)
    for path in paths:
        click.echo(path)
    if verify:
        click.echo("verified against the NumPy engine", err=True)


def _refuse_options_for_files(context: click.Context) -> None:
    for name in ("to", "name", "harness", "library", "single_header", "weights", "threads", "verify"):
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} has no effect without -o")


def _pairs(arguments: Sequence[str], graph: Graph) -> dict[str, str] | Literal[True] | None:
    """Both names may contain `=`."""
    if list(arguments) == ["auto"]:
        return True
    pairs, names = {}, [port.name for port in (*graph.inputs, *graph.overridable)]
    for argument in arguments:
        known = (name for name in names if argument.startswith(f"{name}="))
        name = max(known, key=len, default=argument.partition("=")[0])
        if not (name and argument[len(name) + 1 :]):
            raise InputError(f"--carry is {argument!r}; expected INPUT=OUTPUT, or auto alone")
        if name in pairs:
            raise InputError(f"--carry names the input '{name}' twice")
        pairs[name] = argument[len(name) + 1 :]
    return pairs or None


def _axes(arguments: Sequence[str]) -> dict[str, int] | None:
    axes = {}
    for argument in arguments:
        name, _, axis = argument.rpartition(":")
        if not (name and axis.removeprefix("-").isdecimal()):
            raise InputError(f"--along is {argument!r}; expected INPUT:AXIS, such as audio:2")
        if name in axes:
            raise InputError(f"--along names the input '{name}' twice")
        axes[name] = int(axis)
    return axes or None


def _show_stages(graph: Graph, wanted: str | None, timed: bool, platform: Platform) -> None:
    for stage in compile_in_stages(graph, platform.target):
        if timed:
            click.echo(f"{stage.name:10}{stage.seconds * 1000:10.1f} ms", err=wanted is not None)
        if stage.name == wanted:
            click.echo(stage.text(), nl=False)
            if not timed:
                break
