"""The command `onnxkiln`."""

import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

import onnxkiln
from onnxkiln.cli.common import one_line

_COMMANDS = {
    "run": "running:run",
    "score": "scoring:command",
    "inspect": "inspecting:command",
    "compare": "comparing:command",
    "profile": "running:profile",
    "bench": "running:bench",
    "compile": "exporting:command",
    "gradient": "differentiating:command",
    "cache": "caching:command",
}


class _Commands(click.Group):
    """A subcommand is imported when it is called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == "export":  # as the function is called in Python
            raise click.UsageError("No such command 'export'. Did you mean 'compile'?")
        return pkgutil.resolve_name(f"{__name__}.{_COMMANDS[cmd_name]}") if cmd_name in _COMMANDS else None


@click.group(
    cls=_Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(onnxkiln.__version__, message="onnxkiln %(version)s")
@click.pass_context
def _commands(context: click.Context) -> None:
    """Run ONNX models as compiled C, look inside them, or export them as plain C."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: click.echo(one_line(f"warning: {message}"), err=True)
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
    click.echo(one_line(f"error: {message}"), err=True)
    sys.exit(1)
