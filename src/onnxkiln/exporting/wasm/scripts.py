"""The ES module and its TypeScript declarations. A model's names and strings are only ever JSON there."""

import json
from collections.abc import Iterable
from importlib import resources
from string import Template

from onnxkiln.base import dtypes
from onnxkiln.exporting.programs import ExportedPort, Programs


class _Template(Template):
    delimiter = "@"  # JavaScript has its own use for the dollar


def filled(template: str, **fields: object) -> str:
    text = resources.files("onnxkiln.exporting.wasm").joinpath("templates", template).read_text()
    return _Template(text).substitute(fields)


def render(name: str, programs: Programs, mark: str, *, has_weights: bool) -> dict[str, bytes]:
    carried = programs.state.ports if programs.state else []
    module = filled(
        "model.js",
        name=name,
        mark=mark,
        inputs=_lines(f"{_description(x)}," for x in programs.inputs),
        outputs=_lines(f"{_description(y)}," for y in programs.outputs),
        carried=_lines(f"{_description(x)}," for x in carried),
        strings=_lines(f"{json.dumps(text)}," for text in programs.strings),
        weights=f'() => new URL("{name}.wasm.weights", import.meta.url)' if has_weights else "null",
    )
    results = {y.name: y for y in programs.outputs}.values()  # a graph may list an output twice
    declarations = filled(
        "model.d.ts",
        name=name,
        feeds=_lines(_member(x, is_fed=True) for x in programs.inputs),
        state=_lines(_member(x, is_fed=False) for x in carried),
        results=_lines(_member(y, is_fed=False) for y in results),
    )
    return {f"{name}.js": module.encode(), f"{name}.d.ts": declarations.encode()}


def _lines(lines: Iterable[str]) -> str:
    text = "".join(f"\n  {line}" for line in lines)
    return f"{text}\n" if text else ""


def _typed_array(x: ExportedPort) -> str:
    """Booleans and the narrow types are held as unsigned integers of their width, as in C."""
    bits = 8 * x.type.itemsize
    if x.type in (dtypes.FLOAT32, dtypes.FLOAT64):
        return f"Float{bits}Array"
    return f"{'Big' if bits == 64 else ''}{'Int' if x.type.kind == 'i' else 'Uint'}{bits}Array"


def _description(x: ExportedPort) -> str:
    fields = {
        "name": json.dumps(x.name),
        "type": json.dumps("string" if x.is_text else x.type.name),
        "array": _typed_array(x),
        "dims": json.dumps(x.shape),
    }
    if x.labels is not None:
        labels = (json.dumps(label) if isinstance(label, str) else f"{label}n" for label in x.labels)
        fields["labels"] = f"[{', '.join(labels)}]"
    return f"{{ {', '.join(f'{key}: {value}' for key, value in fields.items())} }}"


def _member(x: ExportedPort, *, is_fed: bool) -> str:
    data = "string[]" if x.is_text else _typed_array(x)
    if is_fed:
        data = {"string[]": "readonly string[]", "Uint8Array": "Uint8Array | Uint8ClampedArray"}.get(
            data, data
        )
    kind = f"Tensor<{data}>"
    if x.labels is not None:
        kind += (
            f" & {{ labels: {'string' if any(isinstance(key, str) for key in x.labels) else 'bigint'}[] }}"
        )
    return f"{json.dumps(x.name)}: {kind};"
