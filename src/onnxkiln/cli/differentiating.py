"""`onnxkiln gradient`."""

from collections.abc import Sequence
from pathlib import Path

import click

from onnxkiln.base.writing import drafted
from onnxkiln.cli.common import PATH, echo
from onnxkiln.tools.differentiation import gradient


@click.command("gradient")
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="FILE", help="The model to write.")
@click.option("--of", required=True, metavar="NAME", help="The value whose sum is differentiated.")
@click.option("--wrt", required=True, multiple=True, metavar="NAME", help="With respect to this. Repeatable.")
@click.option("--cotangent", metavar="NAME", help="Add an input that weights the sum's terms.")
def command(model: Path, output: Path, of: str, wrt: Sequence[str], cotangent: str | None) -> None:
    """Write MODEL with gradients as further outputs, and print their names."""
    result = gradient(model, of=of, wrt=wrt, cotangent=cotangent)
    with drafted(output) as draft:
        draft.write_bytes(result.SerializeToString())
    for value in result.graph.output[-len(wrt) :]:
        echo(value.name)
