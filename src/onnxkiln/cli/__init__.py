"""The command `onnxkiln`."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NoReturn

import click

import onnxkiln
from onnxkiln.cli import exporting, inputs, outputs, timing
from onnxkiln.session import ENGINES

_PATH = click.Path(path_type=Path, readable=False)


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(onnxkiln.__version__, message="onnxkiln %(version)s")
@click.pass_context
def _commands(context: click.Context) -> None:
    """Run ONNX models as compiled C, or export them as plain C."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


_OPTIONS = [
    click.argument("model", type=_PATH),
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
    click.option("--engine", type=click.Choice(ENGINES), default="auto", show_default=True),
    click.option(
        "--threads", type=click.IntRange(0, 1024), default=0, metavar="N", help="0 for one on each core."
    ),
]


def _running(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that `_opened` takes."""
    return reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), command)


def _opened(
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


@_commands.command("run")
@_running
@click.option(
    "-o", "--output", type=_PATH, metavar="FILE.npz", help="Save the outputs, instead of a summary."
)
@click.option("--output-name", "names", multiple=True, metavar="NAME", help="A value to compute. Repeatable.")
def _run(output: Path | None, names: tuple[str, ...], **options: Any) -> None:
    """Run MODEL once."""
    if output is not None and output.suffix != ".npz":
        raise click.UsageError(f"the output file is {output}; expected a name that ends in .npz")
    session, feeds = _opened(**options)
    wanted = list(names) or [y.name for y in session.get_outputs()]
    results = dict(zip(wanted, session.run(wanted, feeds)))
    if output is not None:
        outputs.save(output, results)
        return
    for name, value in results.items():
        click.echo(_one_line(f"{name}: {outputs.summary(value)}"))


@_commands.command("profile")
@_running
@click.option("--trace", type=_PATH, metavar="FILE.json", help="Also save a trace for Perfetto or Chrome.")
def _profile(trace: Path | None, **options: Any) -> None:
    """Show the time that each kernel of MODEL takes."""
    session, feeds = _opened(**options)
    profile = session.profile(feeds)
    for line in str(profile).splitlines():
        click.echo(_one_line(line))
    if trace is not None:
        trace.write_text(profile.chrome_trace())


@_commands.command("bench")
@_running
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1, help="For each engine; 1 by default.")
def _bench(seconds: float, **options: Any) -> None:
    """Measure MODEL's latency, beside onnxruntime's if that is installed."""
    session, feeds = _opened(**options)
    session.run(None, feeds)
    runs: dict[str, Callable[[], object]] = {"onnxkiln": lambda: session.run(None, feeds)}
    peer = timing.peer(options["model"], feeds, options["threads"])
    lines = timing.table(runs if isinstance(peer, str) else {**runs, "onnxruntime": peer}, seconds)
    for line in (*lines, *([peer] if isinstance(peer, str) else [])):
        click.echo(_one_line(line))


_commands.add_command(exporting.command)


def main(arguments: Sequence[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: click.echo(_one_line(f"warning: {message}"), err=True)
        try:
            _commands.main(arguments, "onnxkiln", standalone_mode=False)
        except click.ClickException as error:
            _fail(error.format_message())
        except click.Abort:
            _fail("interrupted")
        except MemoryError as error:
            _fail(f"out of memory. {error}")
        except (onnxkiln.OnnxkilnError, OSError) as error:
            _fail(str(error))


def _fail(message: str) -> NoReturn:
    click.echo(_one_line(f"error: {message}"), err=True)
    sys.exit(1)


def _one_line(text: str) -> str:
    """Names from a model may hold line breaks, or a terminal's control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.splitlines()))
