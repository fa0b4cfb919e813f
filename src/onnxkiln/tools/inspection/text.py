"""The report as a table for a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnxkiln.base.writing import printable
from onnxkiln.tools.inspection.placement import Engine
from onnxkiln.tools.inspection.report import Figure, GraphReport, NodeReport, Report, ValueReport

_NAME, _SHAPE, _FIGURE, _FORMULA = 40, 44, 32, 70
"""The most characters for each."""

_ENGINES: dict[Engine, str] = {
    "native": "native",
    "host": "in Python as host operators",
    "numpy": "in NumPy",
    "undecided": "undecided until there are inputs",
    "unused": "unused",
}


def render(report: Report) -> str:
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    ports = [["input", x["name"], typed(x)] for x in report["inputs"]]
    ports += [["output", y["name"], typed(y)] for y in report["outputs"]]
    lines = [f"{report['name']}, opsets: {opsets}", *_aligned(ports), "", *_table(report), ""]
    return "\n".join(map(printable, [*lines, *_aligned(totals(report)), *_exceptions(report)]))


def typed(value: ValueReport) -> str:
    return f"{value['type'] or '?'} {_shape(value)}".rstrip()


def totals(report: Report) -> list[list[str]]:
    assumed = report["assumed"]
    lengths = _cut(", ".join(f"{name}={n}" for name, n in assumed["dims"].items()), _FORMULA)

    def total(figure: Figure, example: int | None, unit: str) -> str:
        if not isinstance(figure, str):
            return "known only when it runs" if figure is None else f"{figure:,}{unit}"
        formula = f"{figure}{unit}" if len(figure) <= _FORMULA and "..." not in figure else "a long formula"
        return formula if example is None else f"{formula}; {example:,}{unit} at {lengths}"

    engines = Counter(node["engine"] for node, _ in _walk(report))
    packed = report["compiled_weight_bytes"]
    rows = [
        ["nodes", ", ".join(f"{engines[e]:,} {words}" for e, words in _ENGINES.items() if e in engines)],
        ["weights", f"{report['weight_bytes']:,} bytes" + (f"; {packed:,} once compiled" if packed else "")],
        ["FLOPs", total(report["flops"], assumed["flops"], "")],
        ["peak memory", total(report["peak_bytes"], assumed["peak_bytes"], " bytes")],
    ]
    if report["seconds"] is not None:
        shared = "a fused kernel's time is shared among its nodes by their FLOPs"
        rows.append(["time", f"{report['seconds'] * 1e6:,.1f} us in native kernels; {shared}"])
    return rows


def _walk(graph: GraphReport, path: tuple[str, ...] = ()) -> Iterator[tuple[NodeReport, tuple[str, ...]]]:
    for node in graph["nodes"]:
        yield node, path
        for name, body in node["subgraphs"].items():
            yield from _walk(body, (*path, name))


def _table(report: Report) -> list[str]:
    head = ["node", "operator", "type", "shape", "bytes", "scratch", "FLOPs", "runs"]
    rows = [head if report["seconds"] is None else [*head, "time, us"], *_rows(report, "")]
    return _aligned(rows, right=(4, 5, 6, 8))


def _rows(graph: GraphReport, indent: str) -> Iterator[list[str]]:
    for node in graph["nodes"]:
        first, *others = [_cells(y) for y in node["outputs"]] or [["", "", ""]]
        name = node["name"] or next((y["name"] for y in node["outputs"]), "")
        # Exporters' names differ at their ends.
        name = name if len(name) <= _NAME else "..." + name[3 - _NAME :]
        engine = node["engine"] + ", integers" * node["in_integers"]
        costs = [_figure(node["scratch_bytes"]), _figure(node["flops"]), engine]
        time = [] if node["seconds"] is None else [f"{node['seconds'] * 1e6:,.1f}"]
        yield [indent + name, node["op_type"], *first, *costs, *time]
        yield from (["", "", *cells] for cells in others)
        for attribute, body in node["subgraphs"].items():
            yield [f"{indent}  {attribute}:"]
            yield from _rows(body, indent + "    ")


def _exceptions(report: Report) -> Iterator[str]:
    for node, path in _walk(report):
        if node["note"] and not path and node["engine"] not in ("undecided", "unused"):
            yield f"{node['label']}: {node['note']}"


def _cells(value: ValueReport) -> list[str]:
    return [value["type"] or "?", _shape(value), _figure(value["bytes"])]


def _shape(value: ValueReport) -> str:
    if value["shape"] is None:
        return "" if "(" in (value["type"] or "") else "[...]"
    return f"[{_cut(', '.join(map(str, value['shape'])), _SHAPE)}]"


def _figure(figure: Figure) -> str:
    return "?" if figure is None else f"{figure:,}" if isinstance(figure, int) else _cut(figure, _FIGURE)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def _aligned(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in rows]
    columns = range(max(map(len, rows), default=0))
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in columns]
    padded = (((c.rjust if i in right else c.ljust)(widths[i]) for i, c in enumerate(row)) for row in rows)
    return ["  ".join(cells).rstrip() for cells in padded]
