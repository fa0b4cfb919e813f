"""`onnxkiln inspect`."""

from pathlib import Path

import click

from onnxkiln.base.writing import drafted
from onnxkiln.cli import inputs
from onnxkiln.cli.common import PATH, dim_option, echo, echo_json, input_option, json_option
from onnxkiln.frontend.source import Source
from onnxkiln.tools.inspection import inspect


@click.command("inspect")
@click.argument("model", type=PATH)
@dim_option("A dimension's length. Repeatable.")
@json_option
@click.option(
    "--html",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Save an offline page; by default under the model's name, in the current folder.",
)
@click.option("--dot", is_flag=False, flag_value="-", metavar="[FILE]", help="Print or save Graphviz's DOT.")
@input_option("Time each node on this .npy, .npz or ONNX .pb file. Repeatable.")
@click.option("--random", is_flag=True, help="Time each node, making up the inputs that are not given.")
def command(
    model: Path,
    dims: tuple[str, ...],
    as_json: bool,
    html: str | None,
    dot: str | None,
    files: tuple[str, ...],
    random: bool,
) -> None:
    """Show MODEL's shapes, types and costs, and what runs natively."""
    html = f"{model.stem}.html" if html == "" else html
    _check_targets(model, [target for target in ("-" if as_json else None, html, dot) if target is not None])
    source, lengths, feeds = Source.of(model), inputs.lengths(dims), None
    if files or random:
        feeds = inputs.from_files(files, [port.name for port in source.graph.inputs])
        feeds |= inputs.made_up(source, feeds, dims, seed=0) if random else {}
    found = inspect(source, dims=lengths, feeds=feeds)
    if html is not None:
        _deliver(found.to_html(), html)
    if dot is not None:
        _deliver(found.to_dot(), dot)
    if as_json:
        echo_json(found.to_dict())
    elif html is None and dot is None:
        echo(found)


def _check_targets(model: Path, targets: list[str]) -> None:
    if len(set(targets)) < len(targets):
        raise click.UsageError("two of --json, --html and --dot go to one place; give each a file of its own")
    for target in targets:
        if target.lower().endswith(".onnx") or Path(target).resolve() == model.resolve():
            raise click.UsageError(f"the output {target} would replace a model; give it another name")


def _deliver(text: str, target: str) -> None:
    if target == "-":
        click.echo(text.encode(), nl=False)
        return
    with drafted(target) as draft:
        draft.write_bytes(text.encode())
    click.echo(f"wrote {target}", err=True)
