"""`onnxkiln run`, `profile` and `bench`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onnxkiln.cli import outputs, timing
from onnxkiln.cli.common import PATH, echo, one_line
from onnxkiln.cli.trial import Trial, trial_options
from onnxkiln.errors import UnsupportedError
from onnxkiln.tools import peer


@click.command("run")
@trial_options
@click.option("-o", "--output", type=PATH, metavar="FILE.npz", help="Save the outputs, instead of a summary.")
@click.option("--output-name", "names", multiple=True, metavar="NAME", help="A value to compute. Repeatable.")
def run(output: Path | None, names: tuple[str, ...], **options: Any) -> None:
    """Run MODEL once."""
    if output is not None and output.suffix != ".npz":
        raise click.UsageError(f"the output file is {output}; expected a name that ends in .npz")
    session, feeds = Trial(**options).opened()
    wanted = list(names) or [y.name for y in session.get_outputs()]
    results = dict(zip(wanted, session.run(wanted, feeds)))
    if output is not None:
        outputs.save(output, results)
        return
    for name, value in results.items():
        click.echo(one_line(f"{name}: {outputs.summary(value)}"))


@click.command("profile")
@trial_options
@click.option("--trace", type=PATH, metavar="FILE.json", help="Also save a trace for Perfetto or Chrome.")
def profile(trace: Path | None, **options: Any) -> None:
    """Show the time that each kernel of MODEL takes."""
    session, feeds = Trial(**options).opened()
    measured = session.profile(feeds)
    echo(measured)
    if trace is not None:
        trace.write_text(measured.chrome_trace())


@click.command("bench")
@trial_options
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1, help="For each engine; 1 by default.")
def bench(seconds: float, **options: Any) -> None:
    """Measure MODEL's latency, beside onnxruntime's if that is installed."""
    trial = Trial(**options)
    session, feeds = trial.opened()
    session.run(None, feeds)
    runs: dict[str, Callable[[], object]] = {"onnxkiln": lambda: session.run(None, feeds)}
    remarks = []
    try:
        theirs, _ = peer.tried(trial.source.data, trial.source.folder, feeds, trial.threads)
        runs["onnxruntime"] = lambda: theirs.run(None, feeds)
    except UnsupportedError as error:
        remarks.append(str(error))
    for line in (*timing.table(runs, seconds), *remarks):
        click.echo(one_line(line))
