"""`onnxkiln cache`."""

import click

from onnxkiln.cli.common import echo, echo_json, json_option
from onnxkiln.runtime.jit import cache, upkeep


@click.group("cache", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """Show or empty the cache of compiled models."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@command.command("info")
@json_option
def _info(as_json: bool) -> None:
    """Show where it is, and how full."""
    items, limit = upkeep.items(folder := cache.folder()), upkeep.limit()
    nbytes = sum(item.nbytes for item in items)
    libraries = sum(path.suffix == ".so" for item in items for path in item.paths)
    if as_json:
        echo_json({"folder": str(folder), "libraries": libraries, "bytes": nbytes, "limit_bytes": limit})
    else:
        echo(f"{folder}: {libraries:,} libraries, {nbytes / 2**20:,.1f} of {limit >> 20:,} MB")


@command.command("clear")
def _clear() -> None:
    """Remove everything that onnxkiln put there. Open sessions keep working."""
    items = upkeep.items(cache.folder())
    kept = sum(item.nbytes for item in items if not item.remove())
    removed = f"removed {(sum(item.nbytes for item in items) - kept) / 2**20:,.1f} MB"
    echo(f"{removed}; {kept / 2**20:,.1f} MB are in use, or not this user's to remove" if kept else removed)
