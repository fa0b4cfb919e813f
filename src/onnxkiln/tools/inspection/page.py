"""The report as one page, with its style, scripts and data inside it."""

import html
import json
from importlib import resources
from string import Template

from onnxkiln.tools.inspection import text
from onnxkiln.tools.inspection.report import Report

_SCRIPTS = ("model.js", "layout.js", "view.js", "chart.js", "panel.js", "main.js")


def render(report: Report) -> str:
    data = json.dumps({**report, "totals": text.totals(report)}, separators=(",", ":"))
    data = data.replace("<", r"\u003c")  # so that no name can end the element that holds the data
    script = "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(style=_asset("page.css"), script=script, data=data)


def framed(page: str) -> str:
    """The sandbox keeps the page and the notebook out of each other's reach."""
    style = "width: 100%; height: 640px; border: 1px solid #ccc"
    attributes = f'title="Model" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
