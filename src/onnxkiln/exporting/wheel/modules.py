"""A wheel's Python: its contents as a literal, and copies of the modules of onnxkiln that it runs."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from string import Template
from typing import Any

import numpy as np

from onnxkiln.exporting.wheel.runtime.contents import Contents

_COPIES = "_kiln"
_NOTICE = '"""Parts of onnxkiln, which is licensed under the Apache License, Version 2.0."""\n'
_OWN_IMPORT = re.compile(r"^( *from )onnxkiln\b", re.MULTILINE)
_LONGEST_LINE = 100


def render(name: str, contents: Contents) -> dict[str, bytes]:
    """By their paths in the wheel."""
    front = resources.files(__package__).joinpath("package.py.in").read_text("utf-8")
    texts = {"__init__.py": Template(front).substitute(name=name), "_contents.py": _contents_module(contents)}
    needed = [module for text in texts.values() for module in _imports_in(text)]
    if contents.signature.stream is not None:
        needed.append("onnxkiln.streams.stream")
    for module, text in _with_imports(needed).items():
        _, *folders, stem = module.split(".")
        for depth in range(len(folders) + 1):
            texts["/".join([_COPIES, *folders[:depth], "__init__.py"])] = "" if depth else _NOTICE
        texts["/".join([_COPIES, *folders, f"{stem}.py"])] = text
    moved = {path: _OWN_IMPORT.sub(rf"\g<1>{name}.{_COPIES}", text) for path, text in texts.items()}
    return {f"{name}/{path}": text.encode() for path, text in {**moved, "py.typed": ""}.items()}


def _with_imports(modules: Iterable[str]) -> dict[str, str]:
    texts, pending = dict[str, str](), list(modules)
    while pending:
        if (module := pending.pop()) not in texts:
            texts[module] = _file_of(module).read_text("utf-8")
            pending += _imports_in(texts[module])
    return texts


def _imports_in(text: str) -> Iterator[str]:
    """Our own modules, where importing this one imports them."""
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.ImportFrom) and (source := f"{statement.module}").startswith(
            "onnxkiln."
        ):
            is_module = _file_of(source).is_file()
            yield from [source] if is_module else (f"{source}.{alias.name}" for alias in statement.names)


def _file_of(module: str) -> Traversable:
    return resources.files("onnxkiln").joinpath("/".join(module.split(".")[1:]) + ".py")


def _contents_module(contents: Contents) -> str:
    classes: set[type] = set()
    literal = _literal(contents, classes)
    imports = sorted(f"from {kind.__module__} import {kind.__name__}\n" for kind in classes)
    return f"import numpy as np\n\n{''.join(imports)}\nCONTENTS = {literal}\n"


def _literal(value: Any, classes: set[type]) -> str:
    """An expression for the value. The classes that it calls are added to the set."""
    if value is None or type(value) in (bool, int, str):
        return ascii(value)
    if isinstance(value, np.integer):
        return str(value)
    if isinstance(value, np.dtype):
        return f"np.dtype({value.name!r})"
    if isinstance(value, np.ndarray):
        return f"np.frombuffer({value.tobytes()!r}, {value.dtype.name!r}).reshape({value.shape})"
    if isinstance(value, dict):
        return _listed("{", [f"{key!a}: {_literal(item, classes)}" for key, item in value.items()], "}")
    if is_dataclass(value):
        texts = [f"{each.name}={_literal(getattr(value, each.name), classes)}" for each in fields(value)]
    else:
        texts = [_literal(item, classes) for item in value]
    if type(value) is tuple:
        return _listed("(", texts, ",)" if len(texts) == 1 else ")")
    classes.add(type(value))
    return _listed(f"{type(value).__name__}(", texts, ")")


def _listed(opening: str, items: list[str], closing: str) -> str:
    if len(line := ", ".join(items)) <= _LONGEST_LINE:
        return f"{opening}{line}{closing}"
    lines = "\n" + ",\n".join(items)
    return opening + lines.replace("\n", "\n    ") + closing
