"""What a release has made public stays. A line may be added to `api.txt`, but never changed or removed.

`python tests/test_api.py` adds the lines that are missing.
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import click

import onnxkiln
from onnxkiln import cli

PINNED = Path(__file__).with_name("api.txt")
MODULES = ["", ".backend", ".compat", ".eager", ".sklearn"]


def own(thing):
    return str(getattr(thing, "__module__", "")).startswith("onnxkiln")


def parameters(path, function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {position}" * (p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        if not p.name.startswith("_"):
            yield f"{path}({p.name}){place}{' is optional' * (p.default is not p.empty)}"


def facts(path, thing):
    yield path
    if isinstance(thing, enum.EnumType):
        yield from (f"{path}.{member.name} = {member.value}" for member in thing)
    elif inspect.isclass(thing):
        bases = (base for base in thing.__mro__[1:] if issubclass(base, Exception))
        yield from (f"{path} is a {base.__name__}" for base in bases)
        if dataclasses.is_dataclass(thing):
            yield from (f"{path}.{f.name}" for f in dataclasses.fields(thing) if not f.name.startswith("_"))
        for name, member in inspect.getmembers(thing, inspect.isroutine):
            if own(member) and (name == "__init__" or not name.startswith("_")):
                yield from facts(f"{path}.{name}", member)
    elif inspect.isroutine(thing):
        yield from parameters(path, thing)


def flags(path, command):
    yield from (f"{path} {flag}" for p in command.params if isinstance(p, click.Option) for flag in p.opts)
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield f"{path} {name}"
        yield from flags(f"{path} {name}", command.get_command(None, name))


def surface():
    lines = set(flags("$ onnxkiln", cli._commands))
    for module in (importlib.import_module(f"onnxkiln{name}") for name in MODULES):
        defined = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
        for name in getattr(module, "__all__", None) or (n for n in defined if not n.startswith("_")):
            lines.update(facts(f"{module.__name__}.{name}", getattr(module, name)))
    return lines


def pinned():
    return set(PINNED.read_text().splitlines())


def test_nothing_public_is_gone_or_changed():
    lines = surface()
    assert pinned() - lines - {line.removesuffix(" is optional") for line in lines} == set()


def test_nothing_has_become_public_unnoticed():
    assert surface() - pinned() == set()
    assert all(hasattr(onnxkiln, name) for name in onnxkiln.__all__)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
